cmake_minimum_required(VERSION 3.24)
project(run_module LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# -DTORCH_DIR names LibTorch's folder, or the `torch` package's. Torch's own CMake package would
# require the CUDA toolkit that it was built with.
add_executable(run_module run_module.cpp)
target_include_directories(run_module SYSTEM PRIVATE ${TORCH_DIR}/include)
target_link_directories(run_module PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(run_module PRIVATE torch_cpu c10 ${CMAKE_DL_LIBS})
