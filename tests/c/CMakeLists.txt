if(WIN32)
    add_library(test_runner STATIC windows/runner.c)
    target_include_directories(test_runner PUBLIC windows)
else()
    find_package(PkgConfig REQUIRED)
    pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
    add_library(test_runner ALIAS PkgConfig::CMOCKA)
endif()

add_subdirectory(store)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(engine_support STATIC ${support_sources})
target_link_libraries(engine_support PUBLIC store_support)

file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
if(RECOUP_SANITIZE MATCHES thread)
    # These start no thread.
    list(FILTER test_sources EXCLUDE REGEX "test_(budget|controller|counters|optimum|plans|refusals|staying)")
endif()
foreach(source IN LISTS test_sources)
    cmake_path(GET source STEM name)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE engine_support)
    if(NOT name STREQUAL "test_cuda_offload")
        add_store_test(${name} ${name})
    endif()
endforeach()

target_link_libraries(test_faults PRIVATE faulty_disk)
target_link_libraries(test_weights PRIVATE faulty_disk)
add_standin_test(test_weights_standin test_weights cuda)
add_standin_test(test_cuda_offload_standin test_cuda_offload cuda-host)
add_gpu_test(test_cuda_offload_gpu test_cuda_offload cuda-host)

if(WIN32)
    add_library(standin_dxgi MODULE windows/standin_dxgi.c)
    set_target_properties(standin_dxgi PROPERTIES PREFIX "" OUTPUT_NAME dxgi
                          LIBRARY_OUTPUT_DIRECTORY standin)
    # For the Python tests, which find it on the PATH.
    add_library(python_faulty_disk MODULE ../support/faulty_disk.c)
    set_target_properties(python_faulty_disk PROPERTIES PREFIX "" OUTPUT_NAME faulty_disk
                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} C_VISIBILITY_PRESET default)
    # Wine 8 lacks this library, which Rust's extensions import, such as safetensors.
    add_library(bcryptprimitives MODULE windows/process_prng.c)
    set_target_properties(bcryptprimitives PROPERTIES PREFIX ""
                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
    add_executable(test_system windows/test_system.c)
    target_link_libraries(test_system PRIVATE faulty_disk)
    add_standin_test(test_system test_system disk $<TARGET_FILE:standin_dxgi>)
    return()
endif()

add_executable(test_system linux/test_system.c)
target_link_libraries(test_system PRIVATE faulty_disk)
target_link_options(test_system PRIVATE LINKER:--wrap=open)
add_store_test(test_system test_system disk)
add_standin_test(test_system_standin test_system cuda-disk)

set(check_header -I${PROJECT_SOURCE_DIR}/include -fsyntax-only -pedantic -Wall -Wextra -Werror
                 ${CMAKE_CURRENT_SOURCE_DIR}/header.c)
add_test(NAME header_as_c COMMAND ${CMAKE_C_COMPILER} -std=c11 ${check_header})
find_program(CXX_FOR_HEADER NAMES c++ clang++)
if(CXX_FOR_HEADER)
    add_test(NAME header_as_cxx COMMAND ${CXX_FOR_HEADER} -x c++ -std=c++11 ${check_header})
endif()

# `make fuzz` links the fuzzer, with clang. This keeps it compiling, and tells the linter how.
add_library(compiled_only OBJECT fuzz/profile.c header.c)
target_link_libraries(compiled_only PRIVATE store_support)
