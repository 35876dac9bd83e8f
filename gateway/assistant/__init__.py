"""The bundled ACP agent: a program of its own, which the gateway starts like any other."""
