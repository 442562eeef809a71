_target_: lpp.perception.tfidf.Tfidf
c: 0.5
