/* A stand-in for libcuda.so that counts calls, so that ti.init(arch=ti.cuda) works with no GPU.
 *
 * NO KERNEL RUNS. Device memory is host memory, so whatever a kernel would have written reads as zero.
 * It includes no header and links to nothing, so that zig builds it without building a C library first.
 */

typedef unsigned long size_t;
void *memcpy(void *, const void *, size_t);
void *memset(void *, int, size_t);
void *mmap(void *, size_t, int, int, int, long);

/* In the order of COUNTERS in on_mock_driver.py. */
struct {
    size_t launches;
    size_t blocks; /* calls that make the host wait. Even the Async download does, since no host memory is pinned. */
    size_t allocations, bytes_allocated, bytes_zeroed;
} mock_counts;

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };

/* These leave out the parameters that they ignore, which the x86-64 and AArch64 calling conventions allow. */
#define IGNORED(name) int name(void) { return OK; }
#define REFUSED(name) int name(void) { return NOT_SUPPORTED; }
#define COUNTED(name, counter) int name(void) { mock_counts.counter++; return OK; }
#define CREATES(name) int name(void **handle) { *handle = &mock_counts; return OK; }

/* The device: CUDA 12.4, with the attributes of an H100. */

int cuDriverGetVersion(int *version) { *version = 12040; return OK; }
int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGet(int *device) { *device = 0; return OK; }
int cuDeviceGetName(char *name) { memcpy(name, "mock", 5); return OK; }
int cuMemGetInfo_v2(size_t *available, size_t *total) { *available = *total = (size_t)80 << 30; return OK; }
int cuGetErrorString(int error, const char **text) { *text = "from the mock driver"; return OK; }
int cuGetErrorName(int error, const char **name) { *name = "error"; return OK; }

int cuDeviceGetAttribute(int *value, unsigned attribute) {
    switch (attribute) {
    case 2: *value = 1024; break;    /* threads in a block */
    case 16: *value = 132; break;    /* multiprocessors */
    case 41: *value = 1; break;      /* unified addressing */
    case 75: *value = 9; break;      /* compute capability, major */
    case 76: *value = 0; break;      /* and minor */
    case 97: *value = 232448; break; /* shared memory of a block */
    case 106: *value = 32; break;    /* blocks on a multiprocessor */
    case 115: *value = 1; break;     /* memory pools */
    default: return INVALID_VALUE;
    }
    return OK;
}

/* Memory comes from one range of addresses, in rising order, and is never reused. Only written pages take room. */

#define HEAP_SIZE ((size_t)1 << 36)
enum { READ_AND_WRITE = 3, PRIVATE_ANONYMOUS_UNRESERVED = 0x4022 };

static char *heap;
static char *unallocated, *unwritten; /* everything from these addresses on */

int cuInit(void) {
    if (heap) return OK;
    char *range = mmap(0, HEAP_SIZE, READ_AND_WRITE, PRIVATE_ANONYMOUS_UNRESERVED, -1, 0);
    if (range == (char *)-1) return OUT_OF_MEMORY;
    heap = unallocated = unwritten = range;
    return OK;
}

int cuMemAlloc_v2(void **pointer, size_t size) {
    if (size > (size_t)(heap + HEAP_SIZE - unallocated)) return OUT_OF_MEMORY;
    *pointer = unallocated;
    unallocated += (size + 255) / 256 * 256;
    mock_counts.allocations++;
    if (size >= 4096) mock_counts.bytes_allocated += size; /* smaller ones hold the arguments of a launch */
    return OK;
}

int cuMemAllocAsync(void **pointer, size_t size) { return cuMemAlloc_v2(pointer, size); }
int cuMemAllocManaged(void **pointer, size_t size) { return cuMemAlloc_v2(pointer, size); }
COUNTED(cuMemFree_v2, blocks)
IGNORED(cuMemFreeAsync)

/* Taichi asks for the type of memory (2) to tell the device's arrays (2) from the host's. */
int cuPointerGetAttribute(unsigned *value, unsigned attribute, char *pointer) {
    if (attribute != 2 || pointer < heap || pointer >= unallocated) return INVALID_VALUE;
    *value = 2;
    return OK;
}

static void *for_writing(char *start, size_t size) {
    if (start + size > unwritten) unwritten = start + size;
    return start;
}

int cuMemcpyDtoD_v2(char *to, const void *from, size_t size) { memcpy(for_writing(to, size), from, size); return OK; }
int cuMemcpyHtoDAsync_v2(char *to, const void *from, size_t size) { return cuMemcpyDtoD_v2(to, from, size); }

int cuMemcpyHtoD_v2(char *to, const void *from, size_t size) {
    mock_counts.blocks++;
    return cuMemcpyDtoD_v2(to, from, size);
}

int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) {
    mock_counts.blocks++;
    memcpy(to, from, size);
    return OK;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size) { return cuMemcpyDtoH_v2(to, from, size); }

int cuMemsetD8_v2(char *start, unsigned char value, size_t size) {
    if (!value) mock_counts.bytes_zeroed += size;
    if (value || start < unwritten) memset(for_writing(start, size), value, size); /* new memory is zero already */
    return OK;
}

int cuMemsetD32_v2(char *start, unsigned value, size_t count) {
    if (!value) return cuMemsetD8_v2(start, 0, 4 * count);
    unsigned *words = for_writing(start, 4 * count);
    while (count--) words[count] = value;
    return OK;
}

COUNTED(cuLaunchKernel, launches)
COUNTED(cuStreamSynchronize, blocks) COUNTED(cuCtxSynchronize, blocks) COUNTED(cuEventSynchronize, blocks)

/* The rest of what Taichi looks up when it loads the driver. */

CREATES(cuModuleLoadDataEx) CREATES(cuModuleGetFunction)
CREATES(cuCtxCreate_v2) CREATES(cuCtxGetCurrent) CREATES(cuDevicePrimaryCtxRetain)
CREATES(cuDeviceGetDefaultMemPool) CREATES(cuStreamCreate) CREATES(cuEventCreate)
IGNORED(cuCtxSetCurrent) IGNORED(cuCtxSetLimit) IGNORED(cuMemAdvise) IGNORED(cuMemPoolSetAttribute)
IGNORED(cuFuncSetAttribute) IGNORED(cuEventRecord) IGNORED(cuEventDestroy)
REFUSED(cuFuncGetAttribute) REFUSED(cuOccupancyMaxActiveBlocksPerMultiprocessor) REFUSED(cuEventElapsedTime)
REFUSED(cuImportExternalMemory) REFUSED(cuExternalMemoryGetMappedBuffer)
REFUSED(cuExternalMemoryGetMappedMipmappedArray) REFUSED(cuMipmappedArrayGetLevel) REFUSED(cuSurfObjectCreate)
REFUSED(cuImportExternalSemaphore) REFUSED(cuSignalExternalSemaphoresAsync) REFUSED(cuWaitExternalSemaphoresAsync)
