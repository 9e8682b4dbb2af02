cmake_minimum_required(VERSION 3.24)
# Before project(), which under MSVC would choose Debug.
set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type")
project(comfy_int8 LANGUAGES CXX)

option(INT8_TORCH "Build the operator library, which needs torch 2.10 or later" ON)
option(INT8_CUDA "Build the CUDA library, which needs nvcc and CUTLASS's headers" OFF)
set(INT8_CUDA_ARCHITECTURES "75-real;80-real;86-real;89-real;90a-real;100-real;120"
    CACHE STRING "Every card from Turing on, and PTX for later ones")
option(INT8_PROBES "Build the benchmarks' probes, if pybind11 and Python's headers are there" ON)
option(INT8_TESTS "Build the kernels' own tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)

# The folder of an installed package, found without importing it; empty if there is none.
function(find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -X utf8 -c
            "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations)"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET ENCODING UTF-8)
  file(TO_CMAKE_PATH "${folder}" folder)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

add_library(int8_core INTERFACE)
target_include_directories(int8_core INTERFACE ${PROJECT_SOURCE_DIR})
# Back ends agree bit for bit only if the compiler fuses no multiply and add by itself.
set(arithmetic -ffp-contract=off -fno-math-errno)
if(MSVC)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    message(FATAL_ERROR "On Windows the kernels need clang-cl, which Visual Studio's installer offers")
  endif()
  list(TRANSFORM arithmetic PREPEND /clang:)
  target_compile_definitions(int8_core INTERFACE NOMINMAX)
  # With delayed template parsing, torch's stable headers pick the wrong overloads for lists.
  target_compile_options(int8_core INTERFACE $<$<COMPILE_LANGUAGE:CXX>:/Zc:twoPhase>)
endif()
target_compile_options(int8_core INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:$<IF:$<BOOL:${MSVC}>,/W3,-Wall>;-Wextra;${arithmetic}>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")

add_subdirectory(cpu)
if(INT8_CUDA)
  # NVIDIA's nvidia-cutlass package on PyPI has the headers; CUTLASS_ROOT may name another copy.
  find_python_package(cutlass_library cutlass_package)
  find_path(CUTLASS_INCLUDE cute/tensor.hpp REQUIRED
            HINTS ${CUTLASS_ROOT}/include ${cutlass_package}/source/include)
  set(CMAKE_CUDA_ARCHITECTURES ${INT8_CUDA_ARCHITECTURES})
  enable_language(CUDA)
  add_subdirectory(cuda)
endif()
if(INT8_TORCH)
  add_subdirectory(csrc)
endif()
if(INT8_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
