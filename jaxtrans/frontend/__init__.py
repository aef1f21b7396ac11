"""From jaxprs to the IR. Only this package knows primitives, their parameters and the version of JAX."""
