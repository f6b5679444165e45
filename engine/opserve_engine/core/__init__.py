"""What every layer is made of: values, sizes, tensors and limits."""
