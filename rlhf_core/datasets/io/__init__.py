"""From files to rows: finds a source's files, and reads each format."""
