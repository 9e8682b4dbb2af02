include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(GTest)

# The AMX back end's own source, over a model of the tile instructions.
add_library(modelled_amx OBJECT ${PROJECT_SOURCE_DIR}/cpu/isa/amx.cpp)
target_include_directories(modelled_amx BEFORE PRIVATE modelled)
target_compile_definitions(modelled_amx PRIVATE INT8_ISA=modelled with_amx=with_modelled_amx)
target_link_libraries(modelled_amx PRIVATE int8_core)

add_executable(kernel_tests dispatch_test.cpp float_test.cpp linear_test.cpp low_bits_test.cpp
  schedule_test.cpp)
target_compile_options(kernel_tests PRIVATE -O1)
target_link_libraries(kernel_tests PRIVATE int8_cpu modelled_amx GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(kernel_tests DISCOVERY_MODE PRE_TEST)

# The CUDA kernels' own source, compiled as C++ against emulated/cuda/platform.cuh. It needs no nvcc.
set(kernels attention.cu decode.cu gemm_direct.cu gemm_float.cu linear.cpp plan.cpp rows.cu)
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/cuda/)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_executable(emulated_cuda_tests
  ${kernels} emulated/block.cpp emulated/kernels_test.cpp emulated/plan_test.cpp)
target_include_directories(emulated_cuda_tests BEFORE PRIVATE emulated)
# A card faults on a misaligned access, so the host must too.
target_compile_options(emulated_cuda_tests PRIVATE
  -O1 -fno-strict-aliasing -fsanitize=alignment,integer-divide-by-zero -fsanitize-undefined-trap-on-error)
target_link_libraries(emulated_cuda_tests PRIVATE int8_cpu GTest::gtest_main)
if(INT8_CUDA)
  target_sources(emulated_cuda_tests PRIVATE emulated/layouts_test.cpp)
  target_include_directories(emulated_cuda_tests SYSTEM PRIVATE
    ${CUTLASS_INCLUDE} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()
gtest_discover_tests(emulated_cuda_tests DISCOVERY_MODE PRE_TEST)
