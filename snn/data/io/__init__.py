"""What the sources share: downloads, file formats, folders of classes and the errors for damaged files."""
