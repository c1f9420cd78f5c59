"""torch's names for scalar types."""

from refold.tensors.codec import SCALARS, Scalar

STORAGES: dict[str, Scalar] = {
    f"torch.{prefix}Storage": SCALARS[name]
    for prefix, name in {
        "Double": "F64",
        "Float": "F32",
        "Half": "F16",
        "BFloat16": "BF16",
        "Long": "I64",
        "Int": "I32",
        "Short": "I16",
        "Char": "I8",
        "Byte": "U8",
        "Bool": "BOOL",
        "ComplexFloat": "C64",
    }.items()
}
UNTYPED_STORAGE = "torch.storage.UntypedStorage"  # newer types have no storage class of their own
DTYPES: dict[str, Scalar] = {f"torch.{codec.dtype.name}": codec for codec in SCALARS.values()}
