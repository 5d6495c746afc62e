# Builds qruntime_cpu._native. `pip install .` runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.25)
if(CMAKE_HOST_WIN32 AND NOT CMAKE_TOOLCHAIN_FILE AND NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  set(CMAKE_TOOLCHAIN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/cmake/zig.cmake)
endif()
project(qruntime LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL MSVC OR (WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL GNU))
  message(FATAL_ERROR "On Windows the kernels need Clang: MSVC lacks their vector types, and GCC misaligns them. "
                      "Unset CXX to use the Clang that the build brings along.")
endif()

# clang-cl takes GCC's options after a prefix.
macro(spell_for_compiler options)
  if(MSVC)
    list(TRANSFORM ${options} PREPEND /clang:)
  endif()
endmacro()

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
set(flags -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND flags -Wno-maybe-uninitialized -Wno-uninitialized) # GCC 12 warns about its own AVX-512 header.
endif()
spell_for_compiler(flags)
add_compile_options(${flags})
add_compile_definitions(QRUNTIME_EMULATED=$<BOOL:${QRUNTIME_EMULATE}>)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/backends/qruntime_cpu/csrc)
include_directories(${csrc})

# Where objects share an inline function, the linker keeps the first. So they are listed from the plainest up.
set(drivers bit_planes conv isa layout matmul moe openmp plan processor projection quant_gmm quantize search threads
            trial executor/attention executor/cross_attention executor/executor executor/matmuls executor/recurrent
            executor/row_ops executor/select_blocks executor/images dense_conv)
list(TRANSFORM drivers REPLACE ".+" "${csrc}/\\0.cpp")
add_library(drivers OBJECT ${drivers})
set(objects $<TARGET_OBJECTS:drivers>)

# Compiles the kernels once more, with the compiler flags that follow `vnni`.
function(add_instruction_set isa bits vnni)
  if(QRUNTIME_ISAS AND NOT isa IN_LIST QRUNTIME_ISAS)
    return()
  endif()
  add_library(${isa} OBJECT ${csrc}/kernels/table.cpp ${csrc}/kernels/images/table.cpp)
  target_compile_definitions(${isa} PRIVATE ISA=${isa} QRUNTIME_VECTOR_BITS=${bits} QRUNTIME_VNNI=${vnni}
                                            QRUNTIME_NEON=$<STREQUAL:${isa},neon>)
  if(QRUNTIME_EMULATE)
    target_include_directories(${isa} SYSTEM BEFORE PRIVATE tests/cpu/standalone/emulated)
  else()
    set(options ${ARGN})
    spell_for_compiler(options)
    target_compile_options(${isa} PRIVATE ${options})
  endif()
  string(TOUPPER ${isa} name)
  target_compile_definitions(drivers PRIVATE QRUNTIME_BUILT_${name})
  set(objects ${objects} $<TARGET_OBJECTS:${isa}> PARENT_SCOPE)
endfunction()

# Gives an instruction set a second name, under which it uses a matrix unit. That compiles only the unit's own tiles.
function(add_matrix_unit unit isa)
  if(NOT TARGET ${isa} OR NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
    return()
  endif()
  target_compile_definitions(${isa} PRIVATE MATRIX_UNIT=${unit})
  target_compile_options(${isa} PRIVATE ${ARGN})
  string(TOUPPER ${unit} name)
  target_compile_definitions(drivers PRIVATE QRUNTIME_BUILT_${name})
endfunction()

add_instruction_set(scalar 128 0)
# The compiler knows best: Python may be built for another processor than the machine's, and run emulated.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86)
check_cxx_symbol_exists(__aarch64__ "" TARGETS_ARM)
if(TARGETS_X86)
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
  check_cxx_compiler_flag(-mavx512bf16 HAS_BF16_FLAG)
  if(HAS_BF16_FLAG) # Only the bf16 tile uses it, on processors that have it.
    set(bf16 -mavx512bf16)
  endif()
  add_instruction_set(avx512vnni 512 1 ${avx512} -mavx512vnni ${bf16})
  check_cxx_compiler_flag(-mamx-int8 HAS_AMX_FLAG)
  if(QRUNTIME_EMULATE)
    add_matrix_unit(amx avx512vnni)
  elseif(HAS_AMX_FLAG)
    add_matrix_unit(amx avx512vnni -mamx-tile -mamx-int8) # Compilers never use these of their own accord.
  endif()
elseif(TARGETS_ARM)
  if(APPLE) # Its baseline has the dot product.
    add_instruction_set(neon 128 0)
  elseif(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC's early scheduling pass hoists loads until the sums no longer fit in the registers.
    add_instruction_set(neon 128 0 -march=armv8.2-a+dotprod -fno-schedule-insns)
  else()
    add_instruction_set(neon 128 0 -mcpu=generic+dotprod)
  endif()
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[int main() { asm(".arch_extension i8mm"); }]] HAS_I8MM)
  if(HAS_I8MM)
    add_matrix_unit(i8mm neon)
  endif()
endif()

find_package(Threads REQUIRED)
if(QRUNTIME_CHECK)
  file(GLOB check_sources tests/cpu/standalone/*.cpp)
  add_executable(check ${objects} ${check_sources})
  target_link_libraries(check PRIVATE Threads::Threads)
else()
  if(NOT QRUNTIME_PYTHON_HEADERS) # A cross build gives this, and for Windows QRUNTIME_PYTHON_LIBS.
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
    set(QRUNTIME_PYTHON_HEADERS ${Python_INCLUDE_DIRS})
    set(QRUNTIME_PYTHON_LIBS ${Python_LIBRARY_DIRS})
  endif()
  add_library(binding OBJECT ${csrc}/python/module.cpp ${csrc}/python/program.cpp)
  target_include_directories(binding SYSTEM PRIVATE ${QRUNTIME_PYTHON_HEADERS})
  target_compile_definitions(binding PRIVATE Py_LIMITED_API=0x030B0000)
  add_library(_native MODULE $<TARGET_OBJECTS:binding> ${objects})
  target_link_libraries(_native PRIVATE Threads::Threads)
  set_target_properties(_native PROPERTIES PREFIX "" SUFFIX ".abi3.so")
  if(WIN32) # python3.dll leads to whichever Python is running.
    target_link_directories(_native PRIVATE ${QRUNTIME_PYTHON_LIBS})
    target_link_libraries(_native PRIVATE python3)
    set_target_properties(_native PROPERTIES SUFFIX ".pyd")
  elseif(APPLE)
    target_link_options(_native PRIVATE LINKER:-undefined,dynamic_lookup)
  endif()
  install(TARGETS _native LIBRARY DESTINATION qruntime_cpu)
endif()
