add_library(int8_cpu STATIC
  attention.cpp conv.cpp dispatch.cpp known_answer.cpp linear.cpp plan.cpp quantize.cpp scratch.cpp
  isa/portable.cpp)
target_link_libraries(int8_cpu PUBLIC int8_core)

# Only an instruction set's own file gets its flags.
function(add_isa name)
  target_sources(int8_cpu PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(int8_cpu PRIVATE INT8_X86)
  # GCC 12 warns of the undefined registers inside its own intrinsics.
  set(avx2 -mavx2 -mfma -mf16c $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>
           $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
  add_isa(avx2 ${avx2})
  add_isa(avx512_vnni ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
endif()
