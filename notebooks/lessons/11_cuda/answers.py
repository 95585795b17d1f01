import math
import re

from course.authoring.answers import choice_cases, edited, gpu_header
from course.practice import gpus

INDEX = "blockIdx.x * blockDim.x + threadIdx.x"


def must_code(solution, site):
    other = """\ufeff#include <cuda_runtime.h>\r
    static void must(cudaError_t e, const char *what) {\r
        if (!e) return;\r
        fputs(cudaGetErrorString(e), stderr); fputs(what, stderr); exit(e == 700 ? 3 : 4);\r
    } // no line end"""
    return [other], [
        (edited(solution, "exit(1);", ""), "would continue"),
        (edited(solution, "exit(1)", "exit(0)"), "COMPLETED"),
        (edited(solution, "!=", "=="), "print nothing and return"),
        (edited(solution, "stderr", "stdout"), "go to stderr"),
        (edited(solution, "cudaGetErrorString(status)", "status"), "is a number"),
        (edited(solution, "exit(1);", "exit(1)"), "does not compile. Line 5"),
        (edited(solution, '"', "'"), "goes in double quotes"),
        (edited(solution, "exit(1);", "# stop\nexit(1);"), "begins with //"),
    ]


def blocks_for(solution, site):
    return [lambda n, threads: math.ceil(n / threads)], [
        (lambda n, threads: n // threads, "last 232 element(s)"),
        (lambda n, threads: n // threads + 1, "nothing to do"),
        (lambda n, threads: round(n / threads + 0.5), "nothing to do"),
        (lambda n, threads: n / threads, "whole number"),
    ]


def add_kernel(solution, site):
    other = """__global__ void add(int count, const float *__restrict__ a, float *b) {
        size_t at = threadIdx.x + blockDim.x * blockIdx.x;
        if (at >= count) return;
        b[at] = a[at] + b[at];
    }"""
    return [other, edited(solution, "y[i] += x[i]", "atomicAdd(&y[i], __ldg(x + i))")], [
        (edited(solution, "if (i < n) y[i] += x[i]", "y[i] += i < n ? x[i] : 0"), "beyond the end"),
        (edited(solution, "if (i < n)", "if i < n:"), "round brackets"),
        (edited(solution, "if (i < n) ", ""), "With n = 100 and <<<4, 32>>>, thread 4 of block 3 wrote y[100]"),
        (edited(solution, "i < n", "i <= n"), "outside the array"),
        (edited(solution, INDEX, "threadIdx.x"), "3 threads added to y[0]"),
        (edited(solution, "blockDim.x", "256"), "no thread handled 64"),
        (edited(solution, "+=", "="), "not by adding"),
        (edited(solution, "__global__", ""), "plain function"),
        (edited(solution, "int i ", "i "), "needs its type"),
        (edited(solution, ".x", ""), "need their .x"),
        (edited(solution, "void add", "void sum"), "name and parameters"),
    ]


def stride_kernel(solution, site):
    def kernel(body):
        return f"__global__ void add_any(int n, const float *x, float *y) {{ int me = {INDEX}; {body} }}"

    stretch = "int each = (n - 1) / (gridDim.x * blockDim.x) + 1;"
    return [kernel("while (me < n) { y[me] += x[me]; me += blockDim.x * gridDim.x; }")], [
        (kernel("if (me < n) y[me] += x[me];"), "no thread handled 76"),
        (edited(solution, "i < n", "i < std::min(n, n)"), "without std::"),
        (edited(solution, "gridDim.x * ", ""), "threads added to"),
        (kernel("if (!me) for (int i = 0; i < n; i++) y[i] += x[i];"), "one thread handled 100"),
        (kernel(stretch + "for (int i = me * each; i < min(n, me * each + each); i++) y[i] += x[i];"), "Neighbouring"),
    ]


def host_code(solution, site):
    other = """void add_on_gpu(int n, const float *x, float *y) {
        float *both;
        must(cudaMallocManaged((void **)&both, 8 * n), "a");
        memcpy(both, x, 4 * n);
        must(cudaMemcpy(both + n, y, 4 * n, cudaMemcpyDefault), "b");
        dim3 threads(256), blocks(n / threads.x + 1);
        add <<< blocks, threads, 0 >>> (n, both, both + n);
        must(cudaPeekAtLastError(), "c");
        must(cudaDeviceSynchronize(), "d");
        for (int i = 0; i < n; i++) y[i] = both[n + i];
        must(cudaFree(both), "e");
    }"""
    copy_back = 'must(cudaMemcpy(y, device_y, bytes, cudaMemcpyDeviceToHost), "copying y back")'
    waits_first = edited(solution, "must(cudaGetLast", 'must(cudaDeviceSynchronize(), "running"); must(cudaGetLast')
    return [other, edited(solution, "(n + 255) / 256", "ceil(n / 256.0)"), waits_first], [
        (edited(solution, "(n + 255)", "n"), "232 elements of y are wrong"),
        (edited(solution, "(n + 255) / 256", "blocks_for(n, 256)"), "a Python function"),
        (edited(solution, "(n + 255) / 256", "(n + 255) // 256"), "// begins a comment"),
        (edited(solution, "(n + 255) / 256", "n"), "4 are enough"),
        (edited(solution, "(n + 255) / 256, 256", "(n + 127) / 128, 128"), "and here 256"),
        (edited(solution, copy_back, f"cudaDeviceSynchronize(); {copy_back}"), "the cudaDeviceSynchronize fail"),
        (re.sub(r"(add<<<.*\));", r'must(\1, "launching");', solution), "a line of its own"),
        (edited(solution, "*device_y", "device_y").replace("device_y = NULL", "device_y"), "its own *"),
        (edited(solution, "(n + 255) / 256, 256", "1, n"), "at most 1,024"),
        (edited(solution, "(n, device_x, device_y)", "(n, x, y)"), "the device's arrays"),
        (edited(solution, "(y, device_y,", "(device_y, y,"), "order of the pointers"),
        (edited(solution, copy_back, "y[0] = device_y[0]"), "it crashed"),
        (edited(solution, 'must(cudaGetLastError(), "launching add");', ""), "made the launch fail"),
        (edited(solution, copy_back, copy_back[4:]), "cudaMemcpy number 3 fail"),
        (edited(solution, 'must(cudaFree(device_y), "freeing y");', ""), "never freed"),
    ]


def outcomes(solution, site):
    return choice_cases(solution, [("A", "fails", "two things"), ("D", "translated", "no PTX")])


def arch_flags(solution, site):
    return [
        "--generate-code=arch=compute_70,code=[sm_70,compute_70] \\\n -gencode=arch=compute_80,code=sm_80",
        " ".join(f"-gencode arch=compute_{version},code=sm_{version}" for version in (70, 80, 90)),
    ], [
        ("-arch=sm_70", "no machine code for the A100"),
        (solution.rpartition(" -gencode")[0], "An H100"),
        ("-arch=native", "login node"),
        ("-arch=v100", "nvcc refuses"),
        (f"nvcc {solution}", "only the options"),
        (f"{solution} -o add add.cu", "leave out -o"),
    ]


def cuda_script(solution, site):
    setup = "\n".join(site.cuda.setup) if site.cuda else "ml cuda/12"
    arch = re.search(r"-arch=(\w+)", solution)[1]
    commands = f'nvcc --version\nnvcc --gpu-architecture={arch} "$SLURM_SUBMIT_DIR/add.cu" && srun ./a.out\n'
    asked = "=sm_$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | head -1 | tr -d .)"
    old_nvcc = edited(solution, "set -e\n", "module load CUDA/11.1.1-GCC-10.2.0\nset -e\n")
    return [
        f"{gpu_header(site, 10)}{setup}\n{commands}",
        edited(solution, f"={arch}", asked),
        edited(solution, f"-arch={arch}", "-arch=compute_52 -code=sm_52,compute_52"),
        edited(solution, f"-arch={arch}", "-gencode arch=compute_52,code=[sm_52,compute_52]"),
        edited(solution, "-o add add.cu", "-c add.cu -o add.o\nnvcc add.o -o add"),
        edited(old_nvcc, f"={arch}", "=sm_52"),
        edited(old_nvcc, f"={arch}", "=native -o add add.cu || nvcc -arch=sm_52"),
        edited(old_nvcc, f"={arch}", "=native").replace("11.1.1", "11.6.0"),
    ], [
        (edited(solution, f"-arch={arch}", "-arch=compute_70 -code=sm_70"), "no code for it"),
        (edited(old_nvcc, f"={arch}", "=native"), "too old to know the architecture native"),
        (edited(old_nvcc, f"={arch}", " sm_90"), "too old to know the architecture sm_90"),
        (re.sub(r"(?m)^module load.*\n", "", solution), "before the module"),
        (edited(solution, "-O2", "-c"), "With -c"),
        (edited(solution, "-O2", "--fatbin"), "With --fatbin"),
        (edited(solution, f"={arch}", "=v100"), "nvcc would refuse"),
        (edited(solution, "-o add ", ""), "an older `add`"),
        (edited(solution, "./add\n", "./add > rates.txt\n"), "does not reach the job's log"),
        (edited(solution, "set -e\n", ""), "an earlier job had left"),
        (edited(solution, f" -arch={arch}", ""), "no architecture"),
        (edited(solution, f"={arch}", "=sm_120"), "no code for it"),
        (edited(solution, f"-arch={arch}", "-gencode arch=compute_50,code=sm_50"), "no code for it"),
        (edited(solution, "./add\n", "CUDA_VISIBLE_DEVICES= ./add\n"), "hides the job's GPU"),
        (edited(solution, "./add\n", "add\n"), "./ before its name"),
        (edited(solution, "./add\n", ""), "does not then run it"),
        (edited(solution, "./add\n", "./add | cat\n"), "the program failed"),
    ]


def evidence(shown, root):
    assert "release 12." in shown["version"]
    assert "x + y = 10 20 30 40\nexit status 0" in shown["unchecked"]
    assert re.search("CUDA error while allocating x: .*(driver|device)", shown["checked"])
    assert "exit status 1" in shown["checked"]
    assert sorted(re.findall(r"sm_\d+\.\w+", shown["fat"])) == ["sm_70.cubin", "sm_80.cubin", "sm_80.ptx"]
    assert "Submitted batch job" in shown["submit"]
    if (real := gpus.detect()) and real.vendor == "nvidia":
        assert shown["bandwidth"].count("GB/s") == 5
    else:
        assert "ended as FAILED" in shown["bandwidth"]
        assert "CUDA error while looking for a GPU" in shown["bandwidth"]
