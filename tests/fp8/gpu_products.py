"""Gives a CPU the products of a GPU: their rules, from each framework's CUDA source, in NumPy."""

import numpy as np

from twinstep.core.fp8 import plan
from twinstep.tools import reference
from twinstep.tools.reference import fp8 as fp8_reference

FORMATS = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


class GpuProducts:
    """`calls` gets the dtypes of each product: left, right, result, and the bias if it has one."""

    def __init__(self, d, monkeypatch, capability=(9, 0)):
        self.d, self.capability, self.calls, self.factor = d, capability, [], 1
        backend = d.ts.fp8.Linear._backend
        for name in ("_plans", "_has_kernel", "_warned"):
            monkeypatch.setattr(plan, name, type(getattr(plan, name))())
        monkeypatch.setattr(type(backend), "capability", lambda *_: capability)
        monkeypatch.setattr(type(backend), "matmul", self.matmul)
        if d.name == "torch":
            monkeypatch.setattr(d.lib, "_scaled_mm", self.scaled_mm)
        else:
            monkeypatch.setattr(d.lib.linalg, "fp8_fp8_half_gemm_fused", self.half_gemm)

    def values(self, tensor, fp8_format=None):
        with self.d.ts.fp8.Linear._backend.unobserved():
            if fp8_format is None:
                return reference.widen(self.d.numpy(tensor))
            codes = self.d.numpy(tensor.view(self.d.lib.uint8))
        return fp8_reference.dequantize(codes, 1, fp8_format)

    @np.errstate(all="ignore")
    def result(self, a, b, dtype, tensors, factor=1, bias=0):
        names = [self.d.fw.dtype(t) for t in tensors if t is not None]
        self.calls.append((*names[:2], dtype, *names[2:]))
        product = (a.astype(np.float64) @ b) * factor * self.factor + bias
        with self.d.ts.fp8.Linear._backend.unobserved():
            return self.d.tensor(reference.narrow(product.astype(np.float32), dtype))

    def matmul(self, a, b, transpose_a, transpose_b):
        dtype = self.d.fw.dtype(a)
        assert dtype == self.d.fw.dtype(b) and (dtype == "float32" or self.capability >= (8, 0))
        left, right = self.values(a), self.values(b)
        left, right = left.T if transpose_a else left, right.T if transpose_b else right
        return self.result(left, right, dtype, (a, b))

    def check_cublas(self, a, b):
        """cuBLASLt's own rules, for two row-major matrices that are summed over their last axis."""
        if self.capability < (8, 9):
            raise RuntimeError("no FP8 kernel")
        assert a.is_contiguous() and b.is_contiguous() and a.ndim == b.ndim == 2
        assert a.shape[1] == b.shape[1] and b.shape[0] % 16 == b.shape[1] % 16 == 0
        assert a.shape[0] > 0 and a.data_ptr() % 16 == b.data_ptr() % 16 == 0

    def scaled_mm(self, a, b, scale_a, scale_b, bias=None, *, out_dtype, use_fast_accum):
        """aten/src/ATen/native/cuda/ScaledBlas.cpp"""
        fw = self.d.fw
        formats, dtype = [FORMATS[fw.dtype(t)] for t in (a, b)], fw.dtype_name(out_dtype)
        self.check_cublas(a, b.t())
        assert formats != ["e5m2", "e5m2"] and not (use_fast_accum and "e5m2" in formats)
        assert all((fw.dtype(s), s.numel()) == ("float32", 1) for s in (scale_a, scale_b))
        if bias is not None:
            assert fw.dtype(bias) == dtype != "float32"
            assert bias.is_contiguous() and bias.shape == (b.shape[1],)
            assert bias.data_ptr() % 16 == 0
        left, right = map(self.values, (a, b), formats)
        factor = self.values(scale_a).item() * self.values(scale_b).item()
        added = 0 if bias is None else self.values(bias)
        return self.result(left, right, dtype, (a, b, bias), factor, added)

    def half_gemm(self, x, y, transpose_y, output_dtype):
        """paddle/phi/kernels/fusion/fp8_gemm/fp8_gemm_with_cublasLt/cublaslt_gemm.h

        It is registered for e5m2 too, but reads every byte as e4m3. It computes x @ y.T whatever
        its flags say, and takes only its shapes from them.
        """
        assert {self.d.fw.dtype(x), self.d.fw.dtype(y)} <= set(FORMATS)
        assert transpose_y and output_dtype in ("float16", "bfloat16")
        self.check_cublas(x, y)
        return self.result(self.values(x, "e4m3"), self.values(y, "e4m3").T, output_dtype, (x, y))
