// Imitates a GPU on the CPU, for lesson 11's checks: the grid, one thread after another, and a few runtime calls.
// It shows whether indices and error handling are right. It shows nothing of speed, races or shared memory.
// Lines that begin with @ are its report to cuda.py.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define __global__ __attribute__((aligned(4096)))  // a mark by which a kernel is told from a plain function
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
static dim3 gridDim, blockDim, blockIdx(0, 0, 0), threadIdx(0, 0, 0);
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
static const int warpSize = 32;

// With one thread at a time, these need to do nothing special.
template <class T, class V> T atomicAdd(T *address, V value) {
    T old = *address;
    *address += value;
    return old;
}
template <class T> T __ldg(const T *address) { return *address; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline void __syncthreads() {}

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorIllegalAddress = 700,
    cudaErrorUnknown = 999,
};
using cudaError = cudaError_t;
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };

inline const char *cudaGetErrorString(cudaError_t status) {
    switch (status) {
        case cudaSuccess: return "no error";
        case cudaErrorInvalidValue: return "invalid argument";
        case cudaErrorMemoryAllocation: return "out of memory";
        case cudaErrorInvalidConfiguration: return "invalid configuration argument";
        case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
        default: return "unknown error";
    }
}
inline const char *cudaGetErrorName(cudaError_t status) { return status ? "cudaError" : "cudaSuccess"; }

namespace on_cpu {
struct Allocation { char *start; size_t bytes; bool managed; };
static Allocation allocations[64];
static int allocated, calls, call_to_fail;
static cudaError_t last, lasting;  // after an error in a kernel, every later call fails too

inline bool fails(const char *call) {
    printf("\n@ %s\n", call);
    fflush(stdout);
    return ++calls == call_to_fail;
}
inline cudaError_t error(cudaError_t status) { return last = status; }

inline Allocation *holding(const void *address, size_t bytes = 1) {
    for (Allocation &a : allocations)
        if (a.start && address >= a.start && (const char *)address + bytes <= a.start + a.bytes) return &a;
    return nullptr;
}

// Outside kernels and copies, to touch the device's memory is a segmentation fault, as with a real GPU.
inline void open_memory(bool open) {
    for (Allocation &a : allocations)
        if (a.start && !a.managed) mprotect(a.start, a.bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

inline cudaError_t allocate(void **address, size_t bytes, bool managed) {
    if (fails("cudaMalloc") || allocated == 64 || bytes > 1 << 30) return error(cudaErrorMemoryAllocation);
    *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    allocations[allocated++] = {(char *)*address, bytes, managed};
    open_memory(false);
    return cudaSuccess;
}

// cuda.py turns `kernel<<<blocks, threads>>>(arguments)` into `kernel * on_cpu::Launch(blocks, threads)(arguments)`.
template <class Run> struct Ready { Run run; };
template <class Kernel, class Run> void operator*(Kernel kernel, Ready<Run> ready) { ready.run(kernel); }

struct Launch {
    Launch(dim3 blocks, dim3 threads, size_t = 0, void * = nullptr) { gridDim = blocks, blockDim = threads; }

    template <class... Arguments> auto operator()(Arguments... arguments) {
        auto run = [=](auto kernel) {
            char call[64];
            unsigned long blocks = 1ul * gridDim.x * gridDim.y * gridDim.z;
            snprintf(call, sizeof call, "launch %lu %u", blocks, blockDim.x * blockDim.y * blockDim.z);
            if (fails(call) || !gridDim.x || !blockDim.x || blockDim.x > 1024) {
                error(cudaErrorInvalidConfiguration);
                return;
            }
            open_memory(true);
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
                for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) kernel(arguments...);
            open_memory(false);
        };
        return Ready<decltype(run)>{run};
    }
};
}  // namespace on_cpu

template <class T> cudaError_t cudaMalloc(T **to, size_t bytes) { return on_cpu::allocate((void **)to, bytes, false); }
template <class T> cudaError_t cudaMallocManaged(T **to, size_t bytes) { return on_cpu::allocate((void **)to, bytes, true); }

inline cudaError_t cudaDeviceSynchronize() {
    if (on_cpu::fails("cudaDeviceSynchronize")) return on_cpu::error(cudaErrorUnknown);
    return on_cpu::lasting ? on_cpu::error(on_cpu::lasting) : cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(void *) { return cudaDeviceSynchronize(); }
inline cudaError_t cudaDeviceReset() { return cudaSuccess; }
inline cudaError_t cudaPeekAtLastError() { return on_cpu::last; }
inline cudaError_t cudaGetLastError() {
    cudaError_t status = on_cpu::last;
    on_cpu::last = cudaSuccess;
    return status;
}

inline cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    using namespace on_cpu;
    if (fails("cudaMemcpy")) return error(cudaErrorUnknown);
    if (lasting) return error(lasting);
    bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice || holding(to);
    bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice || holding(from);
    if ((to_device && !holding(to, bytes)) || (from_device && !holding(from, bytes))) return error(cudaErrorInvalidValue);
    open_memory(true);
    memmove(to, from, bytes);
    open_memory(false);
    return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, void * = nullptr) {
    return cudaMemcpy(to, from, bytes, kind);
}

inline cudaError_t cudaFree(void *address) {
    using namespace on_cpu;
    if (fails("cudaFree")) return error(cudaErrorUnknown);
    if (!address) return cudaSuccess;
    Allocation *allocation = holding(address);
    if (!allocation) return error(cudaErrorInvalidValue);
    munmap(allocation->start, allocation->bytes + 1);
    allocation->start = nullptr;
    return cudaSuccess;
}
