add_library(int8_cuda STATIC
  attention.cu card.cu decode.cu gemm_direct.cu gemm_float.cu gemm_sm80.cu linear.cpp plan.cpp rows.cu
  $<TARGET_OBJECTS:int8_hopper>)
# wgmma exists only on sm_90a, so its kernel is compiled for nothing else.
add_library(int8_hopper OBJECT gemm_sm90.cu)

foreach(target int8_cuda int8_hopper)
  target_link_libraries(${target} PUBLIC int8_core)
  target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE})
  if(INT8_CUDA_ARCHITECTURES MATCHES "90a")
    target_compile_definitions(${target} PRIVATE INT8_SM90A)
    set_target_properties(int8_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  endif()
endforeach()
