// The nodes of cuda_ops/onnx.py for ONNX Runtime's CPU provider. The session's thread pool processes the clouds in
// parallel.
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <algorithm>

#include "cuda_ops/fps/fps.h"
#include "cuda_ops/neighbors/neighbors.h"

namespace cuda_ops {
namespace {

constexpr Context kSingleThreadContext{1, nullptr};
constexpr auto kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr auto kInt64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;

using Shape = std::vector<int64_t>;

Shape get_shape(Ort::ConstValue tensor) { return tensor.GetTensorTypeAndShapeInfo().GetShape(); }

// Returns the start of each cloud, followed by the end of the last.
Shape read_bounds(Ort::ConstValue offset) {
  const Shape shape = get_shape(offset);
  require(shape.size() == 1, "offsets must be one-dimensional");
  Shape bounds{0};
  bounds.insert(bounds.end(), offset.GetTensorData<int64_t>(), offset.GetTensorData<int64_t>() + shape[0]);
  require(std::is_sorted(bounds.begin(), bounds.end()), "offsets cannot be negative or decrease");
  return bounds;
}

Shape make_uniform_bounds(int64_t cloud_count, int64_t size) {
  Shape bounds;
  for (int64_t cloud = 0; cloud <= cloud_count; ++cloud) bounds.push_back(cloud * size);
  return bounds;
}

// A validated batch of clouds, which is dense if `offset` is null.
struct Batch {
  const float* coord;
  Shape shape, bounds;

  Batch(Ort::ConstValue points, Ort::ConstValue offset)
      : coord(points.GetTensorData<float>()), shape(get_shape(points)) {
    require(shape.size() == (offset ? 2 : 3) && shape.back() == 3, "points must be (B, N, 3), or (N, 3) with offsets");
    bounds = offset ? read_bounds(offset) : make_uniform_bounds(shape[0], shape[1]);
    require(!offset || bounds.back() == shape[0], "the last offset must be the number of points");
    require(bounds.back() <= kMaxPoints, "the point count must be at most 2^30");
    require(std::all_of(coord, coord + 3 * bounds.back(), [](float value) { return std::isfinite(value); }),
            "coordinates must be finite, but some are NaN or infinite");
  }

  const float* get_points(size_t cloud) const { return coord + 3 * bounds[cloud]; }
  int size(size_t cloud) const { return bounds[cloud + 1] - bounds[cloud]; }
};

template <class Body>
void for_each_cloud(const Ort::KernelContext& context, const Batch& batch, Body body) {
  const auto call = [](void* body, size_t cloud) { (*static_cast<Body*>(body))(cloud); };
  context.ParallelFor(call, batch.bounds.size() - 1, 0, &body);
}

void add_index_base(int64_t* index, int64_t count, int64_t index_base) {
  for (int64_t i = 0; i < count; ++i) index[i] += index[i] < 0 ? 0 : index_base;
}

template <bool kHasOffsets>
struct FpsNode {
  static constexpr const char* kName = kHasOffsets ? "OffsetFarthestPointSample" : "FarthestPointSample";
  static constexpr int kCoordInputCount = 1;
  static constexpr int kInputCount = kHasOffsets ? 3 : 1;
  static constexpr int kOutputCount = 1;
  const int64_t count;

  explicit FpsNode(Ort::ConstKernelInfo info) : count(kHasOffsets ? 0 : info.GetAttribute<int64_t>("count")) {
    require(count >= 0 && count <= kMaxPoints, "count must be from 0 to 2^30");
  }

  void run(Ort::KernelContext context) const {
    const Batch batch(context.GetInput(0), kHasOffsets ? context.GetInput(1) : Ort::ConstValue());
    const Shape bounds = kHasOffsets ? read_bounds(context.GetInput(2)) : make_uniform_bounds(batch.shape[0], count);
    require(bounds.size() == batch.bounds.size(), "the offset tensors must have the same number of clouds");
    require(bounds.back() <= kMaxPoints, "the sample count must be at most 2^30");
    for (size_t cloud = 0; cloud + 1 < bounds.size(); ++cloud) {
      require(batch.size(cloud) || bounds[cloud] == bounds[cloud + 1], "cannot sample from an empty cloud");
    }
    const Shape shape = kHasOffsets ? Shape{bounds.back()} : Shape{batch.shape[0], count};
    int64_t* index = context.GetOutput(0, shape).GetTensorMutableData<int64_t>();
    for_each_cloud(context, batch, [&](size_t cloud) {
      const int size = batch.size(cloud);
      const int sample_count = bounds[cloud + 1] - bounds[cloud];
      cpu::sample_farthest_points(kSingleThreadContext, batch.get_points(cloud), nullptr, nullptr, 1, size, size,
                                  sample_count, nullptr, index + bounds[cloud]);
      if (kHasOffsets) add_index_base(index + bounds[cloud], sample_count, batch.bounds[cloud]);
    });
  }
};

template <bool kHasOffsets>
struct NeighborsNode {
  static constexpr const char* kName = kHasOffsets ? "OffsetNeighbors" : "Neighbors";
  static constexpr int kCoordInputCount = 2;
  static constexpr int kInputCount = kHasOffsets ? 4 : 2;
  static constexpr int kOutputCount = 2;
  const int64_t k;
  const float radius;

  explicit NeighborsNode(Ort::ConstKernelInfo info)
      : k(info.GetAttribute<int64_t>("k")), radius(info.GetAttribute<float>("radius")) {
    require(k >= 1 && k <= kMaxPoints && radius >= 0,
            "k must be from 1 to 2^30, and radius must not be negative or NaN");
  }

  void run(Ort::KernelContext context) const {
    const Batch batch(context.GetInput(0), kHasOffsets ? context.GetInput(2) : Ort::ConstValue());
    const Batch queries(context.GetInput(1), kHasOffsets ? context.GetInput(3) : Ort::ConstValue());
    require(queries.bounds.size() == batch.bounds.size(), "points and queries must have the same number of clouds");
    Shape shape = queries.shape;
    shape.back() = k;
    int64_t* index = context.GetOutput(0, shape).GetTensorMutableData<int64_t>();
    float* distance = context.GetOutput(1, shape).GetTensorMutableData<float>();
    for_each_cloud(context, batch, [&](size_t cloud) {
      const int64_t first = queries.bounds[cloud] * k;
      cpu::find_neighbors(kSingleThreadContext, batch.get_points(cloud), nullptr, queries.get_points(cloud), nullptr, 1,
                          batch.size(cloud), batch.size(cloud), queries.size(cloud), k, radius, nullptr, index + first,
                          distance + first);
      if (kHasOffsets) add_index_base(index + first, queries.size(cloud) * k, batch.bounds[cloud]);
    });
  }
};

template <class Function>
OrtStatusPtr run_with_status(Function function) noexcept try {
  function();
  return nullptr;
} catch (const std::exception& error) {
  return Ort::GetApi().CreateStatus(ORT_INVALID_ARGUMENT, error.what());
}

template <class Node>
struct Kernel : Node {
  using Node::Node;
  OrtStatusPtr ComputeV2(OrtKernelContext* context) const {
    return run_with_status([&] { this->run(Ort::KernelContext(context)); });
  }
};

// Coordinates come first among the inputs, and indices first among the outputs.
template <class Node>
struct Operator : Ort::CustomOpBase<Operator<Node>, Kernel<Node>, true> {
  OrtStatusPtr CreateKernelV2(const OrtApi&, const OrtKernelInfo* info, void** kernel) const {
    return run_with_status([&] { *kernel = new Kernel<Node>(Ort::ConstKernelInfo(info)); });
  }
  const char* GetName() const { return Node::kName; }
  size_t GetInputTypeCount() const { return Node::kInputCount; }
  size_t GetOutputTypeCount() const { return Node::kOutputCount; }
  ONNXTensorElementDataType GetInputType(size_t i) const { return i < Node::kCoordInputCount ? kFloat : kInt64; }
  ONNXTensorElementDataType GetOutputType(size_t i) const { return i == 0 ? kInt64 : kFloat; }
};

template <class... Nodes>
Ort::CustomOpDomain make_domain() {
  static const std::tuple<Operator<Nodes>...> operators;
  Ort::CustomOpDomain domain("cuda_ops");
  (domain.Add(&std::get<Operator<Nodes>>(operators)), ...);
  return domain;
}

}  // namespace
}  // namespace cuda_ops

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                               const OrtApiBase* base) {
  using namespace cuda_ops;
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (!api) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "cuda_ops was built with the headers of a newer ONNX Runtime");
  }
  Ort::InitApi(api);
  return run_with_status([&] {
    static Ort::CustomOpDomain domain =
        make_domain<FpsNode<false>, FpsNode<true>, NeighborsNode<false>, NeighborsNode<true>>();
    Ort::UnownedSessionOptions(options).Add(domain);
  });
}
