name: squared_error
