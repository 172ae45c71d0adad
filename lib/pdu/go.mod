module rdmastor/pdu

go 1.27.0
