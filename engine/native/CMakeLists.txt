cmake_minimum_required(VERSION 3.18)
project(opserve_native LANGUAGES CXX)

option(OPSERVE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# A multiply and an add are fused only where a kernel says so, which keeps equal sums equal on every path.
set(FLAGS -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing)
if(OPSERVE_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  list(APPEND FLAGS ${SANITIZERS} -O1 -g1 -DOPSERVE_SANITIZE)
  add_link_options(${SANITIZERS})
endif()

# nanobind builds its module for size, so all that runs in a call is in a library of its own.
add_library(runtime STATIC indexing.cpp memory.cpp plan.cpp sampling.cpp threads.cpp)
target_compile_options(runtime PRIVATE ${FLAGS})
target_link_libraries(runtime PUBLIC Threads::Threads)

file(GLOB KERNELS CONFIGURE_DEPENDS kernels/*.cpp)
function(add_instruction_set name)
  add_library(${name} OBJECT ${KERNELS})
  target_compile_definitions(${name} PRIVATE ISA=${name})
  target_compile_options(${name} PRIVATE ${FLAGS} -fno-exceptions ${ARGN})
  target_sources(runtime PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(dotprod -march=armv8.2-a+dotprod)
endif()

# Symbols stay, for profilers and for the stack of a crash.
nanobind_add_module(_native NOSTRIP module.cpp)
target_link_libraries(_native PRIVATE runtime)
install(TARGETS _native LIBRARY DESTINATION opserve_engine)
