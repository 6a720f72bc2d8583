"""All that can cross a site's boundary. Nothing here reads or writes a file."""
