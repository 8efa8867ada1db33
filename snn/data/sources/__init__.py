"""One format a file. Each registers its readers with ``@register("data", NAME)``, and needs no import."""
