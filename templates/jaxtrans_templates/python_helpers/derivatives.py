"""What is copied into jax.numpy output for a derivative rule that could not be translated."""

import jax


def _without_derivative(message):
    """Makes a function raise an error when it is differentiated."""

    def refuse(primals, tangents):
        raise NotImplementedError(message)

    def decorate(function):
        guarded = jax.custom_jvp(function)
        guarded.defjvp(refuse)
        return guarded

    return decorate
