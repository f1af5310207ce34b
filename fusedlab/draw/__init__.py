"""Pictures, tables and HTML. Nothing here knows any of the tools."""
