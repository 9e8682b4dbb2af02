add_library(int8_cpu STATIC
  attention.cpp conv.cpp dispatch.cpp known_answer.cpp level_table.cpp linear.cpp modulate.cpp
  plan.cpp quantize.cpp quantize_low_bits.cpp scratch.cpp threads.cpp isa/portable.cpp
  forms/dot.cpp forms/packed.cpp forms/panel.cpp forms/slab.cpp)
find_package(Threads REQUIRED)
target_link_libraries(int8_cpu PUBLIC int8_core Threads::Threads)

# Only an instruction set's own file gets its flags.
function(add_isa name)
  target_sources(int8_cpu PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES
    COMPILE_OPTIONS "${ARGN}" COMPILE_DEFINITIONS INT8_ISA=${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(int8_cpu PRIVATE INT8_X86)
  target_sources(int8_cpu PRIVATE features_x86.cpp)
  # GCC 12 warns of the undefined registers inside its own intrinsics.
  set(avx2 -mavx2 -mfma -mf16c $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>
           $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND avx2 -Wa,-muse-unaligned-vector-move)  # it does not align the stack for spills
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_isa(avx2 ${avx2})
  add_isa(avx512_vnni ${avx512})
  add_isa(avx512_low_bits ${avx512})
  # GCC 11 and Clang 12 brought both.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag("-mavxvnni -mamx-int8" INT8_KNOWS_AMX)
  if(INT8_KNOWS_AMX)
    target_compile_definitions(int8_cpu PRIVATE INT8_AMX)
    add_isa(avx_vnni ${avx2} -mavxvnni)
    add_isa(amx ${avx512} -mamx-tile -mamx-int8)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  target_compile_definitions(int8_cpu PRIVATE INT8_ARM)
  target_sources(int8_cpu PRIVATE features_arm.cpp)
  add_isa(neon -march=armv8.2-a+dotprod)
  add_isa(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
