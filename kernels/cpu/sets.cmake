# The library firewing_cpu: the kernels for every instruction set of the target processor, without MLX or Python.
set(here ${CMAKE_CURRENT_LIST_DIR})
set(sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sets avx2 avxvnni avx512 avx512vnni bf16dot)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND sets neon neondot)
endif()
set(avx2_flags -mavx2 -mfma -mf16c)
set(avxvnni_flags ${avx2_flags} -mavxvnni -DFIREWING_AVX2 -DFIREWING_VNNI)
set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
set(avx512vnni_flags ${avx512_flags} -mavx512vnni -DFIREWING_AVX512 -DFIREWING_VNNI)
set(bf16dot_flags ${avx512vnni_flags} -mavx512bf16)
set(neondot_flags -march=armv8.2-a+dotprod -DFIREWING_NEON)

find_package(Threads REQUIRED)
add_library(firewing_cpu STATIC ${here}/dispatch.cpp ${here}/pool.cpp)
target_link_libraries(firewing_cpu PUBLIC Threads::Threads)
target_include_directories(firewing_cpu PUBLIC ${here})

# The linker keeps the first copy of a standard-library template that several sets instantiate.
# The sets are listed from the plainest up, so that copy runs wherever any of its callers does.
foreach(set IN LISTS sets)
  string(TOUPPER ${set} upper)
  add_library(firewing_${set} OBJECT ${here}/instruction_set.cpp)
  target_compile_definitions(firewing_${set} PRIVATE FIREWING_SET=${set} FIREWING_${upper})
  # The compiler may not fuse a multiply with an add by itself: it would do so in some tiles and not in others.
  target_compile_options(firewing_${set} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wno-psabi ${${set}_flags})
  target_sources(firewing_cpu PRIVATE $<TARGET_OBJECTS:firewing_${set}>)
endforeach()
