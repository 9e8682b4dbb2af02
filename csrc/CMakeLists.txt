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

# The schemas and checks, which each device's library compiles in.
add_library(operators OBJECT checks.cpp operators.cpp registration.cpp tensors.cpp weights.cpp)
target_include_directories(operators PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(operators PUBLIC int8_core stable_torch)

add_library(comfy_int8_cpu SHARED
  cpu/context.cpp cpu/conv.cpp cpu/gated_layers.cpp cpu/library.cpp cpu/modulate.cpp
  cpu/quantize_low_bits.cpp cpu/scaled_dot_product.cpp cpu/windows.cpp)
target_link_libraries(comfy_int8_cpu PRIVATE operators int8_cpu)
install(TARGETS comfy_int8_cpu LIBRARY DESTINATION comfy_int8 RUNTIME DESTINATION comfy_int8)

if(TARGET int8_cuda)
  add_library(comfy_int8_cuda SHARED cuda/library.cpp)
  target_link_libraries(comfy_int8_cuda PRIVATE operators int8_cuda ${CMAKE_DL_LIBS})
  install(TARGETS comfy_int8_cuda LIBRARY DESTINATION comfy_int8 RUNTIME DESTINATION comfy_int8)
endif()

find_python_package(pybind11 pybind11_ROOT)
if(INT8_PROBES AND Python_Development.Module_FOUND AND pybind11_ROOT)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_probes NO_EXTRAS cpu/context.cpp cpu/probes.cpp)
  target_link_libraries(_probes PRIVATE int8_cpu stable_torch)
  install(TARGETS _probes LIBRARY DESTINATION comfy_int8)
else()
  message(STATUS "Without Python's headers or pybind11, the benchmarks' probes are left out")
endif()
