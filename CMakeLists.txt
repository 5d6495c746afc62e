# Builds qruntime_cpu._native. `pip install .` runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.25)
project(qruntime LANGUAGES CXX)

option(QRUNTIME_CHECK "Build the standalone check of the kernels, and not the extension" OFF)
option(QRUNTIME_EMULATE "Compile the x86 kernels against emulated intrinsics, for that check" OFF)
set(QRUNTIME_ISAS "" CACHE STRING "For that check, the instruction sets to build (default: all)")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The kernels unroll what should be unrolled; -O3 only makes them larger and slower to compile.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# Every fused multiply-add is written out, so that quantizing rounds as torch does.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
# GCC 12 warns about its own AVX-512 header.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
add_compile_definitions(QRUNTIME_EMULATED=$<BOOL:${QRUNTIME_EMULATE}>)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/backends/qruntime_cpu/csrc)
include_directories(${csrc})

# Where objects share an inline function, the linker keeps the first. So they are listed from the plainest up.
set(drivers attention conv isa layout moe plan product projection quant_gmm quantize threads transformer)
list(TRANSFORM drivers REPLACE ".+" "${csrc}/\\0.cpp")
add_library(drivers OBJECT ${drivers})
set(objects $<TARGET_OBJECTS:drivers>)

# Compiles the kernels once more, with the compiler flags that follow `vnni`.
function(add_instruction_set isa bits vnni)
  if(QRUNTIME_ISAS AND NOT isa IN_LIST QRUNTIME_ISAS)
    return()
  endif()
  add_library(${isa} OBJECT ${csrc}/kernels/table.cpp)
  target_compile_definitions(${isa} PRIVATE ISA=${isa} QRUNTIME_VECTOR_BITS=${bits} QRUNTIME_VNNI=${vnni}
                                            QRUNTIME_NEON=$<STREQUAL:${isa},neon>)
  if(QRUNTIME_EMULATE)
    target_include_directories(${isa} SYSTEM BEFORE PRIVATE tests/cpu/standalone/emulated)
  else()
    target_compile_options(${isa} PRIVATE ${ARGN})
  endif()
  string(TOUPPER ${isa} name)
  target_compile_definitions(drivers PRIVATE QRUNTIME_BUILT_${name})
  set(objects ${objects} $<TARGET_OBJECTS:${isa}> PARENT_SCOPE)
endfunction()

add_instruction_set(scalar 128 0)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni HAS_AVXVNNI_FLAG)
  # This tuning keeps older compilers from splitting unaligned loads in two. It adds no instructions.
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 256 0 ${avx2})
  if(HAS_AVXVNNI_FLAG)
    add_instruction_set(avxvnni 256 1 ${avx2} -mavxvnni)
  endif()
  add_instruction_set(avx512 512 0 ${avx512})
  add_instruction_set(avx512vnni 512 1 ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # GCC's early scheduling pass hoists loads until the sums no longer fit in the registers.
  add_instruction_set(neon 128 0 -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

find_package(Threads REQUIRED)
if(QRUNTIME_CHECK)
  file(GLOB check_sources tests/cpu/standalone/*.cpp)
  add_executable(check ${objects} ${check_sources})
  target_link_libraries(check PRIVATE Threads::Threads)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  add_library(binding OBJECT ${csrc}/python/module.cpp ${csrc}/python/blocks.cpp)
  target_include_directories(binding SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
  target_compile_definitions(binding PRIVATE Py_LIMITED_API=0x030B0000)
  add_library(_native MODULE $<TARGET_OBJECTS:binding> ${objects})
  target_link_libraries(_native PRIVATE Python::Module Threads::Threads)
  set_target_properties(_native PROPERTIES PREFIX "" SUFFIX ".abi3.so")
  install(TARGETS _native LIBRARY DESTINATION qruntime_cpu)
endif()
