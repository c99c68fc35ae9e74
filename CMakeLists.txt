# Builds the kernels without torch, and their C++ tests. The Python package is built by setup.py.
cmake_minimum_required(VERSION 3.24)
project(softmax_xent LANGUAGES CXX)

option(XENT_CUDA "Build the CUDA kernels, if there is a CUDA compiler" ON)
option(XENT_SANITIZE "Run the host code under AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-trapping-math>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(XENT_SANITIZE)
  set(sanitizers -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  add_link_options("$<HOST_LINK:${sanitizers}>")
endif()

# The GPU planner is plain C++, so it is built and tested everywhere.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/cpu/*.cpp csrc/cuda/*.cpp)
add_library(xent STATIC ${host_sources})
target_include_directories(xent PUBLIC csrc)

enable_testing()
function(add_xent_test name source)
  add_executable(${name} tests/cpp/${source})
  target_link_libraries(${name} PRIVATE xent)
  add_test(NAME ${name} COMMAND ${name})
endfunction()
add_xent_test(cpu_test cpu_test.cpp)
add_xent_test(plan_test plan_test.cpp)
add_xent_test(gemm_test gemm_test.cpp)
add_xent_test(once_test once_test.cpp)

if(XENT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(XENT_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  enable_language(CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  # The GEMM needs sm_90a, and is tested through Python.
  list(FILTER cuda_sources EXCLUDE REGEX /cuda/gemm/)
  target_sources(xent PRIVATE ${cuda_sources})
  add_xent_test(cuda_test cuda_test.cu)
  # The CUDA driver maps memory where AddressSanitizer keeps a gap.
  set_tests_properties(cuda_test PROPERTIES
    SKIP_RETURN_CODE 77 ENVIRONMENT ASAN_OPTIONS=protect_shadow_gap=0)
endif()
