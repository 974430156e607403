"""`torch.export`: handing it the sizes that work, and reading its `.pt2` files."""
