# The kernels, as one library that holds a copy for each instruction set of the target.
add_library(kernels STATIC)

function(add_kernels name vector)
  string(MAKE_C_IDENTIFIER "${name}_kernels" table)
  add_library(${table} OBJECT table.cpp)
  target_compile_definitions(${table} PRIVATE VECTOR_${vector} TABLE=${table} TABLE_NAME="${name}")
  # Implicit fused multiply-adds would make a row's bits depend on how its loop was compiled.
  target_compile_options(${table} PRIVATE -O3 -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${table}>)
endfunction()

add_kernels(portable PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 AVX2 ${avx2})
  add_kernels(avx512 AVX512 ${avx512})
  add_kernels(avx512-vnni AVX512 ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon NEON)
endif()
