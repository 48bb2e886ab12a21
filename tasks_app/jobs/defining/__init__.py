"""What a job is: its fields and its versions, and the verbs that change them."""
