cmake_minimum_required(VERSION 3.18)
project(isoserve LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)

# One module for each instruction set, so the linker can't lend one's inline code to another.
function(add_kernels name)
  set(target _${name})
  nanobind_add_module(${target} NOMINSIZE NB_DOMAIN isoserve_${name} ${sources})
  target_compile_definitions(${target} PRIVATE ISOSERVE_MODULE=${target})
  # A contracted a * b + c would round differently from one processor to the next.
  target_compile_options(${target} PRIVATE -O2 -ftree-vectorize -ffp-contract=off -fno-fast-math -fno-math-errno
                         -fno-strict-aliasing -Wall -Wextra -Wno-uninitialized -Wno-maybe-uninitialized ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} LIBRARY DESTINATION isoserve/backends/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DISOSERVE_AVX512)
  add_kernels(avx2 ${avx2} -DISOSERVE_AVX2)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512vnni ${avx512} -mavx512vnni -DISOSERVE_VNNI)
  add_kernels(avx512bf16 ${avx512} -mavx512vnni -mavx512bf16 -DISOSERVE_VNNI -DISOSERVE_BF16)
else()
  add_kernels(neon -march=armv8.2-a+dotprod -DISOSERVE_NEON)
endif()
