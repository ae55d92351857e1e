"""Small versions of the jobs that people bring, on which `auto` meets rules tuned by hand."""
