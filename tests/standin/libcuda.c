// As much of libcuda.so.1 as Triton's launcher calls. It refuses what a card would, and runs nothing.
#include <cuda.h>
#include <string.h>

int shared_limit;                     // bytes for a block
void (*on_launch)(void **arguments);  // gets the addresses of the kernel's arguments

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
  if (config->gridDimX > 0x7fffffff || config->gridDimY > 65535 || config->gridDimZ > 65535 ||
      config->blockDimX > 1024 || config->sharedMemBytes > shared_limit)
    return CUDA_ERROR_INVALID_VALUE;
  on_launch(arguments);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)1;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

#define ANSWER(target, value) { *target = value; return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) ANSWER(function, (CUfunction)1)
CUresult cuGetErrorString(CUresult error, const char **text) ANSWER(text, "invalid argument")
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, (CUcontext)1)
CUresult cuDeviceGet(CUdevice *device, int index) ANSWER(device, index)
CUresult cuPointerGetAttribute(void *found, CUpointer_attribute which, CUdeviceptr at) ANSWER((CUdeviceptr *)found, at)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function)
  ANSWER(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device)
  ANSWER(value, which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_limit : 0)

#define IGNORED { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) IGNORED
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) IGNORED
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) IGNORED

// Triton links to these, and needs none for our kernels.
#define UNUSED { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int *version) UNUSED
CUresult cuCtxGetDevice(CUdevice *device) UNUSED
CUresult cuCtxSetCurrent(CUcontext context) UNUSED
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) UNUSED
CUresult cuCtxSetLimit(CUlimit limit, size_t value) UNUSED
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) UNUSED
