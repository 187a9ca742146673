"""How the patient lies in one scan against the other, before any tissue is deformed."""
