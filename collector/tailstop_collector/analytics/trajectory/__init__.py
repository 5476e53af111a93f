"""One run, cut down to what a chart or a page of rows can show, however many spans it has."""
