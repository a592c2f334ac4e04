"""What users describe: fields, buffers and their options. Nothing here does I/O."""
