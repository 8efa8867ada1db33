"""From run folders to tables and figures. Only ``snn report`` and ``snn.write_report`` are public."""

__all__: list[str] = []
