cmake_minimum_required(VERSION 3.18...3.31)
project(rushlight LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "Rushlight needs a C++20 compiler: install g++ or clang, or name one in CXX.")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(native engine/backends/cpu/native)
add_subdirectory(${native}/kernels)
nanobind_add_module(_native NOMINSIZE
  ${native}/bindings.cpp ${native}/experts.cpp ${native}/paged_attention.cpp ${native}/pool.cpp
  ${native}/program.cpp ${native}/program_primitives.cpp ${native}/recurrent_state.cpp)
target_link_libraries(_native PRIVATE kernels Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION engine/backends/cpu)
