// A CUDA that does nothing. It stands in for the driver, the runtime, cuBLAS and NCCL, so that a real CUDA build of
// torch runs on a machine with no GPU.
//
// Device memory is a range of addresses that cannot be touched, so the host crashes on it as it would with a GPU.
// Kernels are recorded and never run. Whatever is copied back from the device is zero.
//
// install.py adds every other function that torch links to, each of which just reports success.

#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <library_types.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MIB ((size_t)1 << 20)
#define LENGTH(array) (sizeof(array) / sizeof *(array))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// A value for a stream or the like, which only has to differ from all others.
static void *new_handle(void) {
    static uintptr_t last = 0x1000;
    return (void *)__sync_add_and_fetch(&last, 64);
}

#define GIVES_HANDLE(function)        \
    int function(void **handle) {     \
        *handle = new_handle();       \
        return 0;                     \
    }

// ---- The record: a line for each thing that a GPU would have been asked to do.

static FILE *record;

// Starts to record into a file. NULL stops it.
void null_record(const char *path) {
    pthread_mutex_lock(&lock);
    if (record) fclose(record);
    record = path ? fopen(path, "w") : NULL;
    pthread_mutex_unlock(&lock);
}

static int note(const char *kind, const char *name, double amount) {
    pthread_mutex_lock(&lock);
    if (record) fprintf(record, "%s\t%s\t%.0f\n", kind, name, amount);
    pthread_mutex_unlock(&lock);
    return 0;
}

// ---- Cards. NULL_CUDA_CARD chooses one, and NULL_CUDA_GPUS says how many there are.

typedef struct {
    const char *key;
    const char *name;
    int major, minor;
    int memory_mib;
    int multiprocessors;
    int threads_per_multiprocessor;
    int shared_kib_per_block;
    int cache_mib;
} Card;

static const Card CARDS[] = {
    {"h100", "NVIDIA H100 80GB HBM3", 9, 0, 81079, 132, 2048, 227, 50},
    {"a100", "NVIDIA A100-SXM4-80GB", 8, 0, 81151, 108, 2048, 163, 40},
    {"4090", "NVIDIA GeForce RTX 4090", 8, 9, 24080, 128, 1536, 99, 72},
    {"3090", "NVIDIA GeForce RTX 3090", 8, 6, 24135, 82, 1536, 99, 6},
    {"3060", "NVIDIA GeForce RTX 3060", 8, 6, 11910, 28, 1536, 99, 3},
    {"4060", "NVIDIA GeForce RTX 4060", 8, 9, 7806, 24, 1536, 99, 24},
    {"t4", "Tesla T4", 7, 5, 14913, 40, 1024, 64, 4},
    {"b200", "NVIDIA B200", 10, 0, 182632, 148, 2048, 227, 126},
};

static const Card *card(void) {
    const char *key = getenv("NULL_CUDA_CARD") ?: CARDS[0].key;
    for (size_t i = 0; i < LENGTH(CARDS); i++)
        if (!strcmp(CARDS[i].key, key)) return &CARDS[i];
    fprintf(stderr, "NULL_CUDA_CARD = %s is not a card that null.c knows.\n", key);
    abort();
}

static __thread int current_device;

cudaError_t cudaGetDeviceCount(int *count) {
    *count = atoi(getenv("NULL_CUDA_GPUS") ?: "1");
    return cudaSuccess;
}

int nvmlDeviceGetCount_v2(int *count) { return cudaGetDeviceCount(count); }

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    const Card *own = card();
    *properties = (struct cudaDeviceProp){
        .major = own->major,
        .minor = own->minor,
        .totalGlobalMem = own->memory_mib * MIB,
        .l2CacheSize = own->cache_mib * MIB,
        .memoryBusWidth = 5120,
        .multiProcessorCount = own->multiprocessors,
        .maxBlocksPerMultiProcessor = 16,
        .maxThreadsPerMultiProcessor = own->threads_per_multiprocessor,
        .maxThreadsPerBlock = 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .warpSize = 32,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = own->shared_kib_per_block << 10,
        .sharedMemPerMultiprocessor = (own->shared_kib_per_block + (own->major >= 8)) << 10,
        .unifiedAddressing = 1,
        .pciBusID = device,
    };
    strcpy(properties->name, own->name);
    return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    struct cudaDeviceProp own;
    cudaGetDeviceProperties(&own, device);
    const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = own.major,
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = own.minor,
        [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1980000,
        [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 2619000,
        [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = own.memoryBusWidth,
        [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = own.l2CacheSize,
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = own.multiProcessorCount,
        [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = own.maxThreadsPerMultiProcessor,
        [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = own.maxThreadsPerBlock,
        [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = own.maxGridSize[0],
        [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = own.maxGridSize[1],
        [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = own.maxGridSize[2],
        [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = own.warpSize,
        [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = own.regsPerBlock,
        [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = own.regsPerMultiprocessor,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = own.sharedMemPerBlock,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = own.sharedMemPerBlockOptin,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = own.sharedMemPerMultiprocessor,
        [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = 1,
    };
    *value = attribute < CU_DEVICE_ATTRIBUTE_MAX ? values[attribute] : 0;
    return CUDA_SUCCESS;
}

// The runtime numbers its attributes as the driver does.
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 1;
    return cudaSuccess;
}

// ---- Versions, contexts and errors

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }
cudaError_t cudaRuntimeGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuDeviceGet(device, current_device); }

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)(uintptr_t)(64 + 64 * current_device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = device == current_device;
    return CUDA_SUCCESS;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "an error from the null CUDA";
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = cudaGetErrorString((cudaError_t)error);
    return CUDA_SUCCESS;
}

// ---- Memory

typedef struct Block {
    char *start;
    size_t size;
    struct Block *next;
} Block;

static Block *device_blocks, *pinned_blocks;

static void remember(Block **blocks, void *start, size_t size) {
    Block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (Block){start, size, *blocks};
    *blocks = block;
    pthread_mutex_unlock(&lock);
}

// Returns the block's size.
static size_t forget(Block **blocks, void *start) {
    size_t size = 0;
    pthread_mutex_lock(&lock);
    while (*blocks && (*blocks)->start != start) blocks = &(*blocks)->next;
    Block *found = *blocks;
    if (found) {
        size = found->size;
        *blocks = found->next;
        free(found);
    }
    pthread_mutex_unlock(&lock);
    return size;
}

static bool is_pinned(const void *pointer) {
    const char *address = pointer;
    pthread_mutex_lock(&lock);
    Block *block = pinned_blocks;
    while (block && !(block->start <= address && address < block->start + block->size)) block = block->next;
    pthread_mutex_unlock(&lock);
    return block != NULL;
}

// Device addresses are handed out once each, from a range that is far larger than any run needs.
#define ADDRESS_SPACE ((size_t)1 << 45)
#define PAGE (2 * MIB)
static char *device_space;
static size_t addresses_used, memory_used;

__attribute__((constructor)) static void reserve_device_space(void) {
    char *start = mmap(NULL, ADDRESS_SPACE + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        perror("The null CUDA cannot reserve its addresses");
        abort();
    }
    device_space = start + PAGE - (uintptr_t)start % PAGE;
}

static bool on_device(const void *pointer) { return (size_t)((const char *)pointer - device_space) < ADDRESS_SPACE; }

static char *new_addresses(size_t size) {
    return device_space + __sync_fetch_and_add(&addresses_used, (size / PAGE + 1) * PAGE);
}

static bool take_memory(size_t size) {
    if (memory_used + size > card()->memory_mib * MIB) return false;
    __sync_fetch_and_add(&memory_used, size);
    return true;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *total = card()->memory_mib * MIB;
    *free = *total - memory_used;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    if (!take_memory(size)) return cudaErrorMemoryAllocation;
    *pointer = new_addresses(size);
    remember(&device_blocks, *pointer, size);
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    __sync_fetch_and_sub(&memory_used, forget(&device_blocks, pointer));
    return pointer ? note("sync", __func__, 0) : cudaSuccess;
}

// Expandable segments and symmetric memory reserve addresses, and create the memory behind them apart.
CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    *pointer = (CUdeviceptr)new_addresses(size);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    return (CUresult)cudaMalloc((void **)handle, size);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return (CUresult)cudaFree((void *)handle); }

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *granularity = PAGE;
    return CUDA_SUCCESS;
}

// Ranks pass this descriptor to each other, so it has to be a real one.
CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    *(int *)shared = open("/dev/null", O_RDONLY);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type) {
    *handle = (CUmemGenericAllocationHandle)new_handle();
    return CUDA_SUCCESS;
}

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags) {
    remember(&pinned_blocks, pointer, size);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *pointer) {
    forget(&pinned_blocks, pointer);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *pointer == MAP_FAILED ? cudaErrorMemoryAllocation : cudaHostRegister(*pointer, size, 0);
}

cudaError_t cudaFreeHost(void *pointer) {
    munmap(pointer, forget(&pinned_blocks, pointer));
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){.device = current_device, .devicePointer = (void *)pointer};
    if (on_device(pointer)) attributes->type = cudaMemoryTypeDevice;
    if (is_pinned(pointer)) attributes->type = cudaMemoryTypeHost;
    return cudaSuccess;
}

// Triton asks this of each argument, and so refuses a tensor that was left on the host.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    if (!on_device((void *)pointer) && !is_pinned((void *)pointer)) return CUDA_ERROR_INVALID_VALUE;
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (on_device(to) && on_device(from)) return note("kernel", "memcpy", size);
    if (!on_device(to)) memset(to, 0, size);
    // Only a copy with pinned memory is sure to leave the host free.
    if (!is_pinned(on_device(to) ? from : to)) note("sync", "pageable copy", size);
    return note("copy", on_device(to) ? "to device" : "to host", size);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    note("sync", __func__, size);
    return cudaMemcpyAsync(to, from, size, kind, NULL);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    return note("kernel", "memset", size);
}

// ---- Streams, events and graphs

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    *stream = new_handle();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreateWithFlags(stream, flags);
}

struct CUevent_st {
    unsigned long recorded;  // Its place in the order in which events were recorded.
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

// Long enough that an autotuner repeats each kernel only a few times.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = 20;
    return cudaSuccess;
}

// On a busy card an event passes only when the host waits. torch skips some waits for one that has passed.
static bool busy;
static unsigned long events_recorded, events_passed;

void null_busy(bool wanted) { busy = wanted; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->recorded = __sync_add_and_fetch(&events_recorded, 1);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return busy && event->recorded > events_passed ? cudaErrorNotReady : cudaSuccess;
}

static cudaError_t host_waits(const char *kind, const char *name, unsigned long until) {
    if (until > events_passed) events_passed = until;
    return note(kind, name, 0);
}

cudaError_t cudaDeviceSynchronize(void) { return host_waits("sync", __func__, events_recorded); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return host_waits("sync", __func__, events_recorded); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return host_waits("wait", __func__, event->recorded); }

static cudaStream_t capturing;
static unsigned long long captures;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    capturing = stream;
    captures++;
    return note("capture", __func__, 0);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capturing = NULL;
    *graph = (cudaGraph_t)captures;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = capturing && stream == capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    if (id) *id = captures;
    if (graph) *graph = (cudaGraph_t)captures;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1;  // torch warns of an empty graph.
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    *executable = new_handle();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) { return note("replay", __func__, 0); }

// ---- Kernels. torch's own are known by the address of their stub on the host, and Triton's by their name.

static struct {
    const void *stub;
    const char *name;
} registered[1 << 18];
static size_t registered_count;

void **__cudaRegisterFatBinary(void *binary) { return new_handle(); }

void __cudaRegisterFunction(void **binary, const void *stub, const char *symbol, const char *name) {
    if (registered_count == LENGTH(registered)) return;
    registered[registered_count].stub = stub;
    registered[registered_count++].name = name;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *stub) {
    *kernel = stub;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *stub) {
    for (size_t i = 0; record && i < registered_count; i++)
        if (registered[i].stub == stub) return note("kernel", registered[i].name, 0);
    return note("kernel", "unknown", 0);
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
    return __cudaLaunchKernel(stub);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *stub, void **arguments) {
    return __cudaLaunchKernel(stub);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *stub) {
    // torch has no build for 8.9. Such a card runs that for 8.6, and CUB refuses a version that it was not built for.
    const int version = 10 * card()->major + (card()->minor == 9 ? 6 : card()->minor);
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
        .ptxVersion = version,
        .binaryVersion = version,
        .maxDynamicSharedSizeBytes = card()->shared_kib_per_block << 10,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub, int threads,
                                                                   size_t shared, unsigned flags) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *stub, int threads, size_t shared) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, stub, threads, shared, 0);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = new_handle();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return cuModuleLoadData(module, NULL); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)strdup(name);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = 0;
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
    if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    return note("kernel", (const char *)function, 0);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    return note("kernel", (const char *)function, 0);
}

// ---- NVRTC, with which torch compiles its rarer kernels when they are first used.

GIVES_HANDLE(nvrtcCreateProgram)

int nvrtcVersion(int *major, int *minor) {
    *major = CUDA_VERSION / 1000;
    *minor = CUDA_VERSION % 1000 / 10;
    return 0;
}

int nvrtcGetCUBINSize(void *program, size_t *size) {
    *size = 1;
    return 0;
}

int nvrtcGetPTXSize(void *program, size_t *size) { return nvrtcGetCUBINSize(program, size); }

// ---- cuBLAS. A matmul is recorded with its FLOPs. Its headers come only with the whole library, hence plain types.

GIVES_HANDLE(cublasCreate_v2)
GIVES_HANDLE(cublasLtCreate)
GIVES_HANDLE(cublasLtMatmulDescCreate)
GIVES_HANDLE(cublasLtMatmulPreferenceCreate)

size_t cublasLtGetVersion(void) { return 130100; }

int cublasGemmEx(void *handle, int transpose_a, int transpose_b, int m, int n, int k) {
    return note("matmul", __func__, 2.0 * m * n * k);
}

int cublasSgemm_v2(void *handle, int transpose_a, int transpose_b, int m, int n, int k) {
    return note("matmul", __func__, 2.0 * m * n * k);
}

int cublasSgemmStridedBatched(void *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha,
                              void *a, int lda, long stride_a, void *b, int ldb, long stride_b, void *beta, void *c,
                              int ldc, long stride_c, int batch) {
    return note("matmul", __func__, 2.0 * m * n * k * batch);
}

int cublasGemmStridedBatchedEx(void *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha,
                               void *a, int type_a, int lda, long stride_a, void *b, int type_b, int ldb,
                               long stride_b, void *beta, void *c, int type_c, int ldc, long stride_c, int batch) {
    return note("matmul", __func__, 2.0 * m * n * k * batch);
}

typedef struct {
    cudaDataType type;
    double rows, columns;
    int batch;
} Layout;

int cublasLtMatrixLayoutCreate(Layout **layout, cudaDataType type, uint64_t rows, uint64_t columns) {
    *layout = malloc(sizeof **layout);
    **layout = (Layout){type, rows, columns, 1};
    return 0;
}

int cublasLtMatrixLayoutSetAttribute(Layout *layout, int attribute, const int *value) {
    const int batch_count = 5;  // CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT
    if (attribute == batch_count) layout->batch = *value;
    return 0;
}

int cublasLtMatrixLayoutDestroy(Layout *layout) {
    free(layout);
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, Layout *a, Layout *b, Layout *c, Layout *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
    *found = 1;
    return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, Layout *of_a, void *b, Layout *of_b,
                   void *beta, void *c, Layout *of_c, void *d, Layout *of_d) {
    const bool float8 = of_a->type == CUDA_R_8F_E4M3 || of_a->type == CUDA_R_8F_E5M2;
    // A has m x k elements, whether or not it is transposed, and D has n columns.
    return note("matmul", float8 ? "float8" : __func__, 2 * of_a->rows * of_a->columns * of_d->columns * of_d->batch);
}

// ---- cuDNN is not modelled, beyond the version that torch checks. install.py takes that from torch's own needs.

// By this one torch chooses its kernels, and it sends no attention to a cuDNN as old as 8.9.
size_t cudnnGetVersion(void) { return 8900; }
size_t cudnnGetCudartVersion(void) { return CUDA_VERSION; }

int cudnnGetProperty(libraryPropertyType part, int *value) {
    const int parts[] = {CUDNN_VERSION / 10000, CUDNN_VERSION / 100 % 100, CUDNN_VERSION % 100};
    *value = parts[part];
    return 0;
}

// ---- NCCL. No rank waits for another, so one process can play one rank of a large job.

typedef struct {
    int size, rank;
} Communicator;

typedef struct {
    char bytes[128];
} UniqueId;

int ncclCommInitRank(Communicator **communicator, int size, UniqueId id, int rank) {
    *communicator = malloc(sizeof **communicator);
    **communicator = (Communicator){size, rank};
    return 0;
}

int ncclCommInitRankConfig(Communicator **communicator, int size, UniqueId id, int rank) {
    return ncclCommInitRank(communicator, size, id, rank);
}

int ncclCommCount(Communicator *communicator, int *size) {
    *size = communicator->size;
    return 0;
}

int ncclCommUserRank(Communicator *communicator, int *rank) {
    *rank = communicator->rank;
    return 0;
}

// A rank cannot learn how many others chose its colour, so NULL_CUDA_SPLIT says. torch's key is the new rank.
int ncclCommSplit(Communicator *parent, int colour, int key, Communicator **communicator) {
    *communicator = NULL;
    if (colour < 0) return 0;
    return ncclCommInitRank(communicator, atoi(getenv("NULL_CUDA_SPLIT") ?: "2"), (UniqueId){0}, key);
}

int ncclGetVersion(int *version) {
    *version = NCCL_VERSION;
    return 0;
}

int ncclCommGetAsyncError(void *communicator, int *error) {
    *error = 0;
    return 0;
}

#define COLLECTIVE(function)                                    \
    int function(const void *from, void *to, size_t elements) { \
        return note("collective", #function, elements);         \
    }

COLLECTIVE(ncclAllGather)
COLLECTIVE(ncclAllGatherConfig)
COLLECTIVE(ncclAllReduce)
COLLECTIVE(ncclAllReduceConfig)
COLLECTIVE(ncclAlltoAll)
COLLECTIVE(ncclAlltoAllConfig)
COLLECTIVE(ncclReduceScatter)
COLLECTIVE(ncclReduceScatterConfig)

// An uneven all-to-all is a group of sends and receives, which NCCL launches as one kernel.
static __thread size_t elements_to_send;

int ncclSend(const void *from, size_t elements) {
    elements_to_send += elements;
    return 0;
}

int ncclGroupEnd(void) {
    if (elements_to_send) note("collective", "ncclSend", elements_to_send);
    elements_to_send = 0;
    return 0;
}
