find_package(Boost CONFIG REQUIRED COMPONENTS context)

add_library(host_kernels STATIC kernel.cpp nvrtc.cpp)
target_link_libraries(host_kernels PUBLIC meshwright_ir meshwright_cuda_headers Boost::context ${CMAKE_DL_LIBS})

add_library(host_driver SHARED devices.cpp driver.cpp memory.cpp nccl.cpp queues.cpp runtime.cpp)
target_link_libraries(host_driver PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,host_kernels> meshwright_collectives)
# Nothing but NVIDIA's names and its own may stand in for a program's.
target_link_options(host_driver PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(host_driver PROPERTIES OUTPUT_NAME libcuda SUFFIX .so.1)
set_target_properties(host_driver host_kernels PROPERTIES CXX_VISIBILITY_PRESET default UNITY_BUILD OFF)

add_library(host_aten MODULE aten.cpp aten_attention.cpp)
target_link_libraries(host_aten PRIVATE host_driver meshwright_torch_cuda)
target_include_directories(host_aten PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(host_aten PRIVATE -O1)
set_target_properties(host_aten PROPERTIES OUTPUT_NAME aten)

add_library(host_switch MODULE switch.cpp)
target_link_libraries(host_switch PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(host_switch PROPERTIES OUTPUT_NAME switch)

set_target_properties(host_driver host_aten host_switch PROPERTIES
                      PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/host_gpu)
