// An example: labels a point file with a graph from `pointlight export --tables`, in ONNX Runtime.
//
//   label_points MODEL.onnx POINTS.bin > labels.txt
//
// POINTS.bin has one float32 row for each point: x, y, z, then the model's other features. That is the layout of a
// KITTI scan. The output has a class index for each point, or a single one for a classifier.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "cuda_ops/plugins/plan_tables.h"

std::vector<float> read_rows(const char* path, size_t width) {
  const size_t byte_count = std::filesystem::file_size(path);
  std::vector<float> values(byte_count / sizeof(float));
  std::ifstream file(path, std::ios::binary);
  if (byte_count % (width * sizeof(float)) || !file.read(reinterpret_cast<char*>(values.data()), byte_count)) {
    throw std::runtime_error(std::string(path) + " must hold rows of " + std::to_string(width) + " float32 values");
  }
  return values;
}

template <class T>
Ort::Value wrap_tensor(std::vector<T>& values, const std::vector<int64_t>& shape) {
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor<T>(memory, values.data(), values.size(), shape.data(), shape.size());
}

void label_points(const char* model_path, const char* points_path) {
  Ort::Env environment;
  Ort::Session session(environment, model_path, Ort::SessionOptions());
  const auto get_setting = [&](const std::string& name) {
    const auto value = session.GetModelMetadata().LookupCustomMetadataMapAllocated(
        ("pointlight." + name).c_str(), Ort::AllocatorWithDefaultOptions());
    if (!value) throw std::runtime_error(std::string(model_path) + " was not exported with --tables");
    return std::string(value.get());
  };
  const size_t first_feature = get_setting("features").rfind("coord", 0) == 0 ? 0 : 3;
  const std::vector<std::string> names = session.GetInputNames();
  const size_t feat_index = std::find(names.begin(), names.end(), "feat") - names.begin();
  const int64_t channels = session.GetInputTypeInfo(feat_index).GetTensorTypeAndShapeInfo().GetShape()[1];
  const size_t width = first_feature + channels;

  // Keep one point in each voxel.
  const std::vector<float> points = read_rows(points_path, width);
  std::vector<float> all_coord, coord, feat;
  for (auto row = points.begin(); row != points.end(); row += width) all_coord.insert(all_coord.end(), row, row + 3);
  const cuda_ops::Voxels voxels = cuda_ops::grid_sample(all_coord, std::stod(get_setting("grid_size")));
  for (const int32_t index : voxels.index) {
    const auto row = points.begin() + index * width;
    coord.insert(coord.end(), row, row + 3);
    feat.insert(feat.end(), row + first_feature, row + width);
  }

  // Every input but `feat` and `coord` is a table. With TensorRT, copy each to the device and bind it by name.
  std::vector<std::string> table_names;
  std::copy_if(names.begin(), names.end(), std::back_inserter(table_names),
               [](const std::string& name) { return name != "feat" && name != "coord"; });
  const cuda_ops::PlanSettings settings{std::stoi(get_setting("stem_size")), std::stoi(get_setting("depth_margin")),
                                        get_setting("depth_per_level") == "1"};
  auto tables = cuda_ops::build_plan_tables(voxels.grid, table_names, settings);

  const int64_t voxel_count = voxels.index.size();
  std::vector<const char*> input_names;
  std::vector<Ort::Value> inputs;
  for (const std::string& name : names) {
    input_names.push_back(name.c_str());
    if (name == "feat") inputs.push_back(wrap_tensor(feat, {voxel_count, channels}));
    else if (name == "coord") inputs.push_back(wrap_tensor(coord, {voxel_count, 3}));
    else inputs.push_back(wrap_tensor(tables.at(name).values, tables.at(name).shape));
  }
  const char* output_name = "logits";
  const auto outputs = session.Run({}, input_names.data(), inputs.data(), inputs.size(), &output_name, 1);

  const std::vector<int64_t> shape = session.GetOutputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  const bool is_classifier = shape[0] == 1;
  for (const int32_t row : is_classifier ? std::vector<int32_t>{0} : voxels.inverse) {
    const float* logits = outputs[0].GetTensorData<float>() + row * shape[1];
    std::cout << std::max_element(logits, logits + shape[1]) - logits << '\n';
  }
}

int main(int argument_count, char** arguments) try {
  if (argument_count != 3) throw std::runtime_error("usage: label_points MODEL.onnx POINTS.bin");
  label_points(arguments[1], arguments[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
