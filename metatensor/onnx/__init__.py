"""The ONNX front end: a file's nodes are walked on MetaTensors. It needs the extra `[onnx]`, and no PyTorch."""

try:
    import onnx_ir  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ONNX models need the package {error.name}: pip install 'metatensor-shapes[onnx]'", name=error.name
    ) from None
