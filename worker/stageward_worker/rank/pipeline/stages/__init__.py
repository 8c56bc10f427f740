"""The forwards and backwards of one `stage`: its `inputs`, its `backward`, and the `batch` that it works on."""
