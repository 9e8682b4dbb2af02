find_package(Python REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)

# The folder of an installed package, found without importing it; empty if there is none.
function(find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations)"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  file(TO_CMAKE_PATH "${folder}" folder)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(torch torch_dir)
if(NOT EXISTS "${torch_dir}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "The native library needs torch 2.10 or later in ${Python_EXECUTABLE}")
endif()
find_library(torch_cpu torch_cpu PATHS "${torch_dir}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

set(schemas ${PROJECT_SOURCE_DIR}/python/comfy_int8/ops/schemas.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${schemas})
file(READ ${schemas} INT8_SCHEMAS)
configure_file(schemas.h.in schemas.h @ONLY)

add_library(stable_torch INTERFACE)
target_include_directories(stable_torch SYSTEM INTERFACE "${torch_dir}/include")
# One binary for torch 2.10 and every later release.
target_compile_definitions(stable_torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(stable_torch INTERFACE ${torch_cpu})

add_library(comfy_int8_cpu SHARED checks.cpp gated_layers.cpp library.cpp operators.cpp tensors.cpp)
target_include_directories(comfy_int8_cpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(comfy_int8_cpu PRIVATE int8_cpu stable_torch)
install(TARGETS comfy_int8_cpu LIBRARY DESTINATION comfy_int8 RUNTIME DESTINATION comfy_int8)

find_python_package(pybind11 pybind11_ROOT)
if(Python_Development.Module_FOUND AND pybind11_ROOT)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_probes NO_EXTRAS probes.cpp)
  target_link_libraries(_probes PRIVATE int8_cpu stable_torch)
  install(TARGETS _probes LIBRARY DESTINATION comfy_int8)
else()
  message(STATUS "Without Python's headers or pybind11, the benchmarks' probes are left out")
endif()
