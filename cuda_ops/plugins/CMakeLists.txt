# The plan library, the ONNX Runtime library and the TensorRT plugins. None needs Python; see docs/deployment.md.
cmake_minimum_required(VERSION 3.24)
project(cuda_ops_plugins LANGUAGES CXX)

set(ONNXRUNTIME_DIR "" CACHE PATH "A directory with ONNX Runtime's include/ and lib/: builds cuda_ops_onnxruntime and label_points")
set(TENSORRT_DIR "" CACHE PATH "A directory with TensorRT's include/: builds cuda_ops_tensorrt and tensorrt_test")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
include_directories(../..)

add_library(cuda_ops_plan SHARED plan_tables.cpp)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(cuda_ops_plan PRIVATE OpenMP::OpenMP_CXX)
endif()

if(ONNXRUNTIME_DIR)
  find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h PATHS ${ONNXRUNTIME_DIR}/include
    PATH_SUFFIXES onnxruntime onnxruntime/core/session NO_DEFAULT_PATH NO_CACHE REQUIRED)
  add_library(cuda_ops_onnxruntime SHARED
    onnxruntime.cpp ../spatial/kd_tree.cpp ../fps/sample.cpp ../neighbors/search.cpp)
  target_include_directories(cuda_ops_onnxruntime SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
  # SIMD without OpenMP's threads: the session's thread pool processes the clouds.
  target_compile_options(cuda_ops_onnxruntime PRIVATE
    -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd)

  find_library(ONNXRUNTIME_LIBRARY onnxruntime PATHS ${ONNXRUNTIME_DIR}/lib NO_DEFAULT_PATH NO_CACHE)
  if(ONNXRUNTIME_LIBRARY)
    add_executable(label_points label_points.cpp)
    target_include_directories(label_points SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
    target_link_libraries(label_points PRIVATE cuda_ops_plan ${ONNXRUNTIME_LIBRARY})
    # conda-forge's library needs the newer libstdc++ that is installed beside it.
    target_link_directories(label_points PRIVATE ${ONNXRUNTIME_DIR}/lib)
  endif()
endif()

if(TENSORRT_DIR)
  find_path(TENSORRT_INCLUDE NvInferRuntime.h PATHS ${TENSORRT_DIR}/include
    PATH_SUFFIXES ${CMAKE_LIBRARY_ARCHITECTURE} NO_DEFAULT_PATH NO_CACHE REQUIRED)
  if(NOT DEFINED ENV{CUDAARCHS} AND NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  enable_language(CUDA)
  include_directories(SYSTEM ${TENSORRT_INCLUDE} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda;--expt-relaxed-constexpr>")
  add_library(cuda_ops_tensorrt SHARED tensorrt.cpp ../spatial/curve_order.cu ../fps/sample.cu ../neighbors/search.cu)
  add_executable(tensorrt_test ../../tests/cuda_ops/tensorrt_test.cu)
  target_link_libraries(tensorrt_test PRIVATE cuda_ops_tensorrt)
endif()
