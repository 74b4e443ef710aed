# Sets MESHWRIGHT_HAS_CUDA, and defines meshwright_cuda_headers and meshwright_torch_cuda, if PyTorch is a CUDA build.
#
# GPU kernels are compiled when they are needed, by NVRTC, so neither nvcc nor a driver takes part in the build. The
# libraries are the ones that PyTorch loads. A few of the headers come only with the toolkit, with NVIDIA's package
# nvidia-cuda-crt, or with Triton.
option(MESHWRIGHT_REQUIRE_CUDA "Fail instead of building without GPU workers" OFF)
set(MESHWRIGHT_HAS_CUDA OFF)
set(WORKER_CUDA_MAJOR 0)
set(cuda_lacks "a CUDA build of PyTorch")
if(EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so AND TORCH_CUDA_MAJOR)
  cmake_path(GET TORCH_ROOT PARENT_PATH packages)
  set(roots ${packages}/nvidia/cu${TORCH_CUDA_MAJOR})
  foreach(part cuda_runtime cuda_nvrtc cuda_nvcc cuda_cccl cublas cusparse cusolver nccl)
    list(APPEND roots ${packages}/nvidia/${part})
  endforeach()
  list(APPEND roots $ENV{CUDA_HOME} $ENV{CONDA_PREFIX} /usr/local/cuda ${packages}/triton/backends/nvidia)

  set(cuda_lacks "")
  set(cuda_folders "")
  foreach(header cuda_runtime_api.h nvrtc.h nccl.h cublas_v2.h cusparse.h cusolverDn.h crt/host_defines.h nv/target)
    string(MAKE_C_IDENTIFIER MESHWRIGHT_${header} folder)
    find_path(${folder} ${header} HINTS ${roots} PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)
    if(${folder})
      list(APPEND cuda_folders ${${folder}})
    else()
      list(APPEND cuda_lacks ${header})
    endif()
  endforeach()
  foreach(library cudart nvrtc)
    find_library(MESHWRIGHT_${library} lib${library}.so.${TORCH_CUDA_MAJOR} HINTS ${roots} PATH_SUFFIXES lib lib64)
    if(NOT MESHWRIGHT_${library})
      list(APPEND cuda_lacks lib${library}.so.${TORCH_CUDA_MAJOR})
    endif()
  endforeach()
endif()

if(cuda_lacks)
  list(JOIN cuda_lacks ", " cuda_lacks)
  if(MESHWRIGHT_REQUIRE_CUDA)
    message(FATAL_ERROR "GPU workers need ${cuda_lacks}.")
  endif()
  message(WARNING "Building without GPU workers, which need ${cuda_lacks}.")
  return()
endif()

set(MESHWRIGHT_HAS_CUDA ON)
set(WORKER_CUDA_MAJOR ${TORCH_CUDA_MAJOR})
list(REMOVE_DUPLICATES cuda_folders)
add_library(meshwright_cuda_headers INTERFACE)
target_include_directories(meshwright_cuda_headers SYSTEM INTERFACE ${cuda_folders})

# Its kernels register themselves, so it must be linked though no symbol asks for it.
add_library(meshwright_torch_cuda INTERFACE)
target_link_libraries(meshwright_torch_cuda INTERFACE
  meshwright_torch meshwright_cuda_headers -Wl,--push-state,--no-as-needed ${TORCH_ROOT}/lib/libtorch_cuda.so
  -Wl,--pop-state ${TORCH_ROOT}/lib/libc10_cuda.so ${MESHWRIGHT_cudart})

# Where an installed program finds those libraries, in this environment or in another of the same PyTorch.
set(MESHWRIGHT_CUDA_RPATH "")
foreach(library ${MESHWRIGHT_cudart} ${MESHWRIGHT_nvrtc})
  cmake_path(GET library PARENT_PATH folder)
  cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${packages} OUTPUT_VARIABLE relative)
  list(APPEND MESHWRIGHT_CUDA_RPATH "$ORIGIN/../../${relative}" ${folder})
endforeach()
