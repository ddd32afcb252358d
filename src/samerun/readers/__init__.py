"""From files to records: tables, conversations, images and text. Readers know no model and no trainer."""
