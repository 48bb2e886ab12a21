"""What a job is: its fields, its parameters and its versions, and the verbs that change them."""
