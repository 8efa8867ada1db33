"""One dataset or format a file. Each registers its reader with ``@register("data", NAME)``, and needs no import."""
