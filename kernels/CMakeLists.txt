cmake_minimum_required(VERSION 3.25)
project(firewing_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "Firewing compiles its CPU kernels, which needs the headers of ${Python_EXECUTABLE} (Python.h). "
                      "Install python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}-dev on Debian or Ubuntu, "
                      "or python3-devel on Fedora, and then install Firewing again.")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(firewing_reader STATIC reader/reader.cpp reader/loader.cpp)
target_link_libraries(firewing_reader PUBLIC Threads::Threads)

# The modules share MLX's domain, so that each knows the other's classes.
nanobind_add_module(reader NB_STATIC NB_DOMAIN mlx reader/bindings.cpp)
target_link_libraries(reader PRIVATE firewing_reader)
install(TARGETS reader LIBRARY DESTINATION firewing_kernels)

nanobind_add_module(encoder NB_STATIC NOMINSIZE NB_DOMAIN mlx encoder/search.cpp)
target_compile_options(encoder PRIVATE -O3 -Wno-psabi)
target_link_libraries(encoder PRIVATE Threads::Threads)
install(TARGETS encoder LIBRARY DESTINATION firewing_kernels)

if(APPLE)
  return()  # Metal does the arithmetic there
endif()

include(cpu/sets.cmake)
execute_process(COMMAND ${Python_EXECUTABLE} -m mlx --cmake-dir OUTPUT_VARIABLE MLX_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(MLX CONFIG REQUIRED)

# libmlx is found at run time because firewing_kernels imports mlx.core first.
nanobind_add_module(cpu NB_STATIC NOMINSIZE NB_DOMAIN mlx cpu/bindings.cpp)
target_link_libraries(cpu PRIVATE mlx firewing_cpu firewing_reader)
install(TARGETS cpu LIBRARY DESTINATION firewing_kernels)
