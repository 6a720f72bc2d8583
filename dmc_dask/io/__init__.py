"""Records in; models, releases and labels out."""
