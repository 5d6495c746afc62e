# A toolchain: the Clang and libc++ of PyPI's `ziglang` package, which has every system's headers and needs no SDK.
# Windows builds with it, so an install there needs no compiler of its own. The checks cross-build with it on Linux.
#
#   Python_EXECUTABLE   a Python that has the package
#   QRUNTIME_TARGET     such as aarch64-macos; by default, the Windows that this runs on
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES Python_EXECUTABLE QRUNTIME_TARGET)

execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ziglang; print(ziglang.__path__[0], end='')"
                OUTPUT_VARIABLE zig_folder COMMAND_ERROR_IS_FATAL ANY)
file(TO_CMAKE_PATH "${zig_folder}" zig_folder)
find_program(zig zig PATHS "${zig_folder}" NO_DEFAULT_PATH NO_CACHE REQUIRED)

if(QRUNTIME_TARGET MATCHES "^([^-]+)-(windows|macos)")
  set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
  string(REPLACE windows Windows CMAKE_SYSTEM_NAME ${CMAKE_MATCH_2})
  string(REPLACE macos Darwin CMAKE_SYSTEM_NAME ${CMAKE_SYSTEM_NAME})
  set(CMAKE_INSTALL_NAME_TOOL true) # CMake wants one for macOS, but nothing is installed.
  set(target ${QRUNTIME_TARGET})
elseif("$ENV{PROCESSOR_ARCHITECTURE}" STREQUAL "ARM64")
  set(target aarch64-windows-gnu)
else()
  set(target x86_64-windows-gnu)
endif()

# Without a target, zig would compile everything for this very processor. It builds its libc++ once for each level of
# optimization, which takes minutes, so CMake's probes get the same level as the kernels.
set(CMAKE_CXX_COMPILER "${zig}" c++ -target ${target} -O2)
