cmake_minimum_required(VERSION 3.24)
project(cuda_ops LANGUAGES CXX)

set(CUDA_OPS_CUDA AUTO CACHE STRING "Compile the CUDA kernels: ON, OFF, or AUTO (where nvcc is found)")
if(DEFINED ENV{CUDA_OPS_CUDA})
  set(CUDA_OPS_CUDA $ENV{CUDA_OPS_CUDA})
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

# Every op's directory is compiled: *.cpp for the CPU, *.cu for the GPU, and *.hd.cpp for both.
file(GLOB cpu_sources CONFIGURE_DEPENDS cuda_ops/*/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS cuda_ops/*/*.cu)
file(GLOB portable_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} cuda_ops/*/*.hd.cpp)
list(FILTER cpu_sources EXCLUDE REGEX "cuda_ops/(plugins/[^/]*|native/module.cpp)$")
list(FILTER cuda_sources EXCLUDE REGEX "cuda_ops/plugins/[^/]*$")

add_library(kernels OBJECT ${cpu_sources})
target_include_directories(kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_options(kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno -fno-trapping-math>)
# These select indices by comparing distances, which must round as on the GPU: no fused multiply-add.
file(GLOB exact_sources cuda_ops/fps/*.cpp cuda_ops/neighbors/*.cpp)
set_source_files_properties(${exact_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
if(OpenMP_CXX_FOUND)
  target_link_libraries(kernels PUBLIC OpenMP::OpenMP_CXX)
endif()

find_program(NVCC NAMES $ENV{CUDACXX} nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin NO_CACHE)
if(CUDA_OPS_CUDA STREQUAL "AUTO" AND NOT NVCC)
  message(STATUS "cuda_ops: nvcc was not found, so only the CPU kernels are built")
elseif(CUDA_OPS_CUDA)
  # sm_80 code also runs on RTX 30 and 40 cards, and later GPUs compile the sm_90 PTX when it loads.
  if(DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  if(NVCC AND NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${NVCC})
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
    message(FATAL_ERROR "cuda_ops needs CUDA 12.0 or later, but ${CMAKE_CUDA_COMPILER} is version "
      "${CMAKE_CUDA_COMPILER_VERSION}. Set CUDACXX to a newer nvcc, or CUDA_OPS_CUDA=OFF for the CPU kernels only.")
  endif()
  foreach(source ${portable_sources})
    file(CONFIGURE OUTPUT ${source}.cu CONTENT "#include \"${source}\"\n")
    list(APPEND cuda_sources ${PROJECT_BINARY_DIR}/${source}.cu)
  endforeach()
  target_sources(kernels PRIVATE ${cuda_sources})
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90(-real)?|native|all|all-major)(;|$)")  # wgmma needs the sm_90a target
    set_source_files_properties(cuda_ops/convolution/hopper.cu PROPERTIES
      COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
  endif()
  set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  target_compile_definitions(kernels PUBLIC CUDA_OPS_WITH_CUDA)
  target_compile_options(kernels PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda --expt-relaxed-constexpr -lineinfo>)
endif()

pybind11_add_module(_C NO_EXTRAS cuda_ops/native/module.cpp)
target_link_libraries(_C PRIVATE kernels)
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(_C PRIVATE
  CUDA_OPS_ARCHITECTURES="${architectures}" CUDA_OPS_NVCC="${CMAKE_CUDA_COMPILER_VERSION}")
install(TARGETS _C DESTINATION cuda_ops/native)
